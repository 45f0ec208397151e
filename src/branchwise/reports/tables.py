"""The report's tables, as rows of text under a header, and as Markdown or CSV."""

import csv
import io
import re
from collections.abc import Mapping, Sequence

from branchwise.files import Row
from branchwise.reports.diagnostics import DIFFICULTIES
from branchwise.reports.results import FAILURES, score

Table = list[list[str]]
Named = Mapping[str, Row]
WRONG_SHOWN = 50


def results(metrics: Named) -> Table:
    rewarded = any("reward" in run for run in metrics.values())
    digits = 2 if rewarded else 1
    header = ["run", "split", "reward" if rewarded else "accuracy %", "95% interval"]
    more = ["forward passes"] if rewarded else ["coverage %", "precision %"]
    rows = [[*header, "paired difference", *more, "tokens", "seconds"]]
    for name, run in metrics.items():
        own, low, high = (f"{score(run, end):.{digits}f}" for end in ("", "_low", "_high"))
        paired = ""
        if versus := run.get("versus"):
            figures = (f"{score(versus, end):+.{digits}f}" for end in ("", "_low", "_high"))
            paired = "{} ({} to {}) vs {}".format(*figures, versus["run"])
        if rewarded:
            more = [f"{run['policy_forward'] + run['verifier_forward']:.0f}"]
        else:
            more = [_percent(run["coverage"]), _percent(run["precision"])]
        cost = f"{run['tokens']:.0f}", f"{run['seconds']:.1f}"
        rows.append([name, run["split"], own, f"{low} to {high}", paired, *more, *cost])
    return rows


def seeds(metrics: Named) -> Table:
    rows = [["run", "seeds", "result of each"]]
    for name, run in metrics.items():
        if len(run["seeds"]) > 1:
            each = map(_figure if "reward" in run else _percent, run["by_seed"])
            rows.append([name, ", ".join(map(str, run["seeds"])), ", ".join(each)])
    return rows


def failures(metrics: Named) -> Table:
    header = ["no right path sampled %", "sampled and pruned %", "finished and outvoted %"]
    return _shares(metrics, "failures", FAILURES, header)


def difficulty(metrics: Named) -> Table:
    return _shares(metrics, "by_difficulty", DIFFICULTIES, [f"{one} %" for one in DIFFICULTIES])


def _shares(metrics: Named, field: str, keys: Sequence[str], header: Sequence[str]) -> Table:
    having = {name: run[field] for name, run in metrics.items() if field in run}
    return [["run", *header]] + [
        [name, *(_percent(shares.get(key)) for key in keys)] for name, shares in having.items()
    ]


def improvement(metrics: Named, work: Named) -> Table:
    """`work` has, by round or baseline, the tokens `sampled` and the `seconds` up to its end."""
    runs = ("greedy", "search", "validation", "old-policy", "old-verifiers")
    rows = [["models", "greedy", "search", "search on validation", "with the old policy"]]
    rows[0] += ["with the old verifiers", "tokens sampled", "training seconds"]
    for name, cost in work.items():
        found = (metrics.get(cost.get(run, f"{name}/{run}")) for run in runs)
        scores = ["" if run is None else f"{score(run):.{1 + ('reward' in run)}f}" for run in found]
        rows.append([name, *scores, str(cost["sampled"]), f"{cost['seconds']:.0f}"])
    return rows


def verifiers(diagnostics: Named) -> Table:
    rows = [["verifier", "final AUROC", "Brier score by step", "score variance by difficulty"]]
    for name, found in diagnostics.items():
        brier = ", ".join(map(_figure, found["brier"].values()))
        variances = ", ".join(f"{k} {v:.4f}" for k, v in found["variance_by_difficulty"].items())
        rows.append([name, _figure(found["final_auroc"]), brier, variances])
    return rows


def uncertainty(diagnostics: Named) -> Table:
    rows = [["verifier", "inputs", "standard deviation", "AUROC against familiar"]]
    for name, found in diagnostics.items():
        for kind, figures in (found["uncertainty"] or {}).items():
            rows.append([name, kind, _figure(figures["deviation"]), _figure(figures["auroc"])])
    return rows


def embedders(diagnostics: Named) -> Table:
    return [["embedder", "pairs", "correlation before", "after"]] + [
        [name, str(found["held_out_pairs"]), *map(_figure, found["correlation"].values())]
        for name, found in diagnostics.items()
    ]


def reward_models(diagnostics: Named) -> Table:
    return [["reward model", "pairs", "ranked rightly %"]] + [
        [name, str(found["held_out_pairs"]), _percent(found["accuracy"])]
        for name, found in diagnostics.items()
    ]


def redundancy(metrics: Named) -> Table:
    rows = [["run", "merge", "similarity degree"]]
    for name, run in metrics.items():
        if degree := run["similarity_degree"]:
            rows.append([name, run["settings"].get("merge", "exact"), f"{degree:.2f}"])
    return rows


def wrong_answers(rows: Sequence[Row]) -> Table:
    wrong = {row["question"]: row for row in rows if row["correct"] is False}
    return [["id", "question", "answer", "failure"]] + [
        [row["id"], row["question"], row["answer"] or "", row.get("failure") or ""]
        for row in [*wrong.values()][:WRONG_SHOWN]
    ]


def lineage(records: Named, code: Mapping[str, str]) -> Table:
    rows = [["artifact", "stage", "parent models", "data", "code"]]
    for name, record in records.items():
        inputs = (record[kind].items() for kind in ("models", "data"))
        cells = (", ".join(f"{path} {digest[:8]}" for path, digest in own) for own in inputs)
        rows.append([name, record["stage"], *cells, code[name][:8]])
    return rows


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def _percent(share: float | None) -> str:
    return "" if share is None else f"{100 * share:.1f}"


def markdown(table: Table) -> str:
    """It also reads well as plain text. No cell can end its row, or open a tag or a link."""
    rows = [[re.sub(r"([|<\[\\`])", r"\\\1", " ".join(c.split())) for c in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def as_csv(table: Table) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    formula = re.compile(r"(?![-+]?[\d.]+$)\s*[-+=@]")
    text = io.StringIO()
    csv.writer(text).writerows(["'" * bool(formula.match(c)) + c for c in row] for row in table)
    return text.getvalue()
