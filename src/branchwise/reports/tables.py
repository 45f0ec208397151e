"""The report's tables, as rows of text under a header, and as Markdown or CSV."""

import csv
import io
import re
from collections.abc import Callable, Mapping, Sequence

from branchwise.errors import printable
from branchwise.files import Row
from branchwise.reports.conclusions import Scale, interval_of, verdict
from branchwise.reports.diagnostics import DIFFICULTIES
from branchwise.reports.metrics import FAILURES, score

Table = list[list[str]]
Named = Mapping[str, Row]
TOKENS = "tokens per problem"
EVERY_N_SHOWN = 8


def results(metrics: Named) -> Table:
    rewarded = any("reward" in run for run in metrics.values())
    digits = 2 if rewarded else 1
    header = ["run", "split", "reward" if rewarded else "accuracy %", "95% interval"]
    more = ["forward passes"] if rewarded else ["coverage %", "precision %"]
    ungraded = ["ungraded"] if any(run.get("ungraded") for run in metrics.values()) else []
    rows = [[*header, "paired difference", *more, *ungraded, TOKENS, "seconds per problem"]]
    is_counted = any(run.get("operations") for run in metrics.values())
    rows[0] += ["GFLOP per problem"] * is_counted
    for name, run in metrics.items():
        own, low, high = (f"{score(run, end):.{digits}f}" for end in ("", "_low", "_high"))
        paired = ""
        if versus := run.get("versus"):
            figures = (f"{score(versus, end):+.{digits}f}" for end in ("", "_low", "_high"))
            paired = "{} ({} to {}) vs {}".format(*figures, versus["run"])
        if rewarded:
            # What a replay leaves to compute says nothing of what the search costs.
            forwarded = f"{run['policy_forward'] + run['verifier_forward']:.0f}"
            more = ["replayed" if run.get("replayed_tokens") else forwarded]
        else:
            more = [_percent(run["coverage"]), _percent(run["precision"])]
        more += [str(run.get("ungraded", 0))] if ungraded else []
        cost = [f"{run['tokens']:.0f}", f"{run['seconds'] / run['problems']:.3g}"]
        operations = run.get("operations")
        cost += [f"{float(f'{operations / 1e9:.3g}'):g}" if operations else ""] * is_counted
        rows.append([name, run["split"], own, f"{low} to {high}", paired, *more, *cost])
    return rows


def curves(points: Sequence[Row]) -> Table:
    """A line for each n: all of a small pool's, and else the powers of two and the last."""
    rules = [*dict.fromkeys(point["rule"] for point in points)]
    at, most = {(p["rule"], p["n"]): p for p in points}, max(point["n"] for point in points)
    gain, tokens = "weighted" in rules, "tokens" in points[0]
    rows = [["n", *[TOKENS] * tokens, *(f"{rule} %" for rule in rules)]]
    rows[0] += ["weighted less majority"] * gain
    for n in range(1, most + 1):
        if most <= EVERY_N_SHOWN or n == most or n.bit_count() == 1:
            cells = [_with_interval(at[rule, n], "accuracy", "") for rule in rules]
            cells += [_with_interval(at["weighted", n], "gain", "+")] if gain else []
            rows.append([str(n), *([f"{at['pass', n]['tokens']:.0f}"] if tokens else []), *cells])
    return rows


def _with_interval(point: Row, key: str, sign: str) -> str:
    figures = (f"{100 * point[key + end]:{sign}.1f}" for end in ("", "_low", "_high"))
    return "{} ({} to {})".format(*figures)


def adaptive(points: Sequence[Row]) -> Table:
    rows = [["rule", "most samples", "accuracy %", TOKENS]]
    for point in points:
        tokens = f"{point['tokens']:.0f}" if "tokens" in point else ""
        rows.append([point["rule"], str(point["n"]), _with_interval(point, "accuracy", ""), tokens])
    return rows


def abstaining(metrics: Named) -> Table:
    rows = [["run", "calibration error", "least confidence", "answered %", "right of those %"]]
    for name, run in metrics.items():
        for one in {one["share"]: one for one in run.get("answered", ())}.values():
            figures = f"{run['calibration_error']:.3f}", f"{one['least']:.2f}"
            rows.append([name, *figures, _percent(one["share"]), _percent(one["accuracy"])])
    return rows


def choices(metrics: Named) -> Table:
    rows = [["run", "candidate", "on validation", TOKENS, "chosen"]]
    for name, run in metrics.items():
        for rival, found in run.get("choices", {}).items():
            figures = _figure(found["score"]), f"{found['tokens']:.0f}"
            rows.append([name, rival, *figures, "yes" if rival == run["chosen"] else ""])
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
    return _by_key(metrics, "failures", FAILURES, header)


def difficulty(metrics: Named) -> Table:
    return _by_key(metrics, "by_difficulty", DIFFICULTIES, [f"{one} %" for one in DIFFICULTIES])


def tokens_by_difficulty(metrics: Named) -> Table:
    header = [f"{level}, tokens" for level in DIFFICULTIES]
    return _by_key(metrics, "tokens_by_difficulty", DIFFICULTIES, header, "{:.0f}".format)


def candidate_rewards(metrics: Named) -> Table:
    rows = [["run", "candidates", "mean reward of all", "reward of the best"]]
    for name, run in metrics.items():
        if own := run.get("candidate_rewards"):
            rows.append([name, f"{own['count']:.1f}", f"{own['mean']:.2f}", f"{own['best']:.2f}"])
    return rows


def _by_key(
    metrics: Named,
    field: str,
    keys: Sequence[str],
    header: Sequence[str],
    shown: Callable[[float], str] | None = None,
) -> Table:
    """A column for each key of the runs' `field`. Unless `shown` otherwise, they are shares."""
    having, shown = {n: run[field] for n, run in metrics.items() if field in run}, shown or _percent
    return [["run", *header]] + [
        [name, *(shown(own[key]) if key in own else "" for key in keys)]
        for name, own in having.items()
    ]


def improvement(metrics: Named, work: Named) -> Table:
    """`work` has, by round or baseline, the tokens `sampled` and the `seconds` up to its end."""
    rows = [["models", "greedy", "change in greedy", "search", "change in search"]]
    rows[0] += ["search on validation", "with the old policy", "with the old verifiers"]
    rows[0] += ["training tokens in all", "training seconds in all"]
    for name, cost in work.items():
        cells = []
        for kind in ("greedy", "search", "validation", "old-policy", "old-verifiers"):
            run = metrics.get(cost.get(kind, f"{name}/{kind}"), {})
            decimals = 2 if "reward" in run else 1
            cells.append(f"{score(run):.{decimals}f}" if run else "")
            if kind in ("greedy", "search"):
                is_first = kind in cost  # the first models name their own runs
                cells.append("" if is_first or "versus" not in run else change_of(run["versus"]))
        rows.append([name, *cells, f"{cost['sampled']:,}", f"{cost['seconds']:.0f}"])
    return rows


def change_of(versus: Row) -> str:
    gain = interval_of(versus)
    return f"{Scale('reward' in versus).change(gain)}, {verdict(gain)}"


def verifiers(diagnostics: Named) -> Table:
    rows = [["verifier", "within-problem AUROC", "final AUROC", "Brier score by step"]]
    rows[0] += ["score variance by difficulty", "AUROC among siblings, by step"]
    for name, found in diagnostics.items():
        brier = ", ".join(map(_figure, found["brier"].values()))
        variances = ", ".join(f"{k} {v:.4f}" for k, v in found["variance_by_difficulty"].items())
        aurocs = found.get("within_auroc"), found["final_auroc"]
        depths = found.get("sibling_auroc_by_depth", {}).items()
        siblings = ", ".join(f"{at}: {own['auroc']:.2f} ({own['broods']})" for at, own in depths)
        rows.append([name, *map(_figure, aurocs), brier, variances, siblings])
    return rows


def uncertainty(diagnostics: Named) -> Table:
    rows = [["verifier", "inputs", "standard deviation", "AUROC against familiar"]]
    for name, found in diagnostics.items():
        for kind, figures in (found["uncertainty"] or {}).items():
            rows.append([name, kind, _figure(figures["deviation"]), _figure(figures["auroc"])])
    return rows


def embedders(diagnostics: Named) -> Table:
    return [["embedder", "pairs", "correlation before", "correlation after"]] + [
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
    return [["id", "question", "answer given", "failure"]] + [
        [row["id"], row["question"], row["answer"] or "", row.get("failure") or ""] for row in rows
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


def _one_line(cell: str) -> str:
    return printable(" ".join(cell.split()))


def markdown(table: Table) -> str:
    """It also reads well as plain text. No cell can end its row, or open a tag or a link."""
    rows = [[re.sub(r"([|<\[\\`])", r"\\\1", _one_line(c)) for c in row] for row in table]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)


def as_csv(table: Table) -> str:
    """Text that a spreadsheet would take for a formula gets an apostrophe in front."""
    formula = re.compile(r"(?![-+]?[\d.]+$)\s*[-+=@]")
    text = io.StringIO()
    csv.writer(text).writerows(
        ["'" * bool(formula.match(c)) + printable(c) for c in row] for row in table
    )
    return text.getvalue()
