"""All runs together: the metrics, their paired differences, and the table that shows them."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import fmean

from branchwise.files import Row, read_jsonl
from branchwise.reports.runs import RESULTS, load_summary
from branchwise.reports.statistics import paired_interval

_OUTCOMES: dict[str, Callable[[Row], bool]] = {
    "accuracy": lambda row: bool(row["correct"]),
    "coverage": lambda row: any(candidate["correct"] for candidate in row["candidates"]),
}


def collect_metrics(runs: Path, versus: Mapping[str, str | None]) -> dict[str, Row]:
    """Each run's summary, compared with its `versus` run, or else the first on its problems."""
    metrics = {name: load_summary(runs / name) for name in versus}
    outcomes = {name: _outcomes(runs / name) for name in versus}
    for name, summary in metrics.items():
        comparable = [
            other
            for other in metrics
            if outcomes[other]["accuracy"].keys() == outcomes[name]["accuracy"].keys()
        ]
        baseline = versus[name] or comparable[0]
        if baseline != name and baseline in comparable:
            summary["versus"] = {"run": baseline}
            for measure, new in outcomes[name].items():
                old = outcomes[baseline][measure]
                figures = paired_interval([*new.values()], [old[question] for question in new])
                keys = (measure, f"{measure}_low", f"{measure}_high")
                summary["versus"] |= dict(zip(keys, figures, strict=True))
    return metrics


def _outcomes(run: Path) -> dict[str, dict[str, float]]:
    """By measure and question, the mean over seeds."""
    by_question = defaultdict(list)
    for row in read_jsonl(run / RESULTS):
        by_question[row["question"]].append(row)
    return {
        measure: {question: fmean(map(outcome, rows)) for question, rows in by_question.items()}
        for measure, outcome in _OUTCOMES.items()
    }


def report_page(
    metrics: Mapping[str, Row], diagnostics: Mapping[str, Row], embedders: Mapping[str, Row]
) -> str:
    sections = {
        "Results": results_table(metrics),
        "Verifiers, on validation rollouts": verifiers_table(diagnostics),
        "Uncertainty, on validation rollouts": uncertainty_table(diagnostics),
        "Embedders, on held-out pairs": embedders_table(embedders),
        "Redundancy of sibling steps": redundancy_table(metrics),
    }
    filled = {title: table for title, table in sections.items() if table.count("\n") > 2}
    return "\n".join(f"# {title}\n\n{table}" for title, table in filled.items())


def plot_data(metrics: Mapping[str, Row], diagnostics: Mapping[str, Row]) -> dict[str, list[Row]]:
    """Points for the plots that dvc.yaml declares."""
    measures = ("accuracy", "coverage", "tokens", "seconds")
    calibration = [
        point | {"verifier": name}
        for name, found in diagnostics.items()
        for point in found["calibration"]
    ]
    return {
        "runs": [
            {"run": name} | {key: run[key] for key in measures} for name, run in metrics.items()
        ],
        "calibration": calibration or [{"score": None, "correct": None}],
    }


def results_table(metrics: Mapping[str, Row]) -> str:
    header = ["run", "split", "accuracy %", "95% interval", "paired difference", "coverage %"]
    rows = [[*header, "tokens", "seconds"]]
    for name, run in metrics.items():
        difference = ""
        if versus := run.get("versus"):
            points = (100 * versus[f"accuracy{end}"] for end in ("", "_low", "_high"))
            difference = "{:+.1f} ({:+.1f} to {:+.1f}) vs {}".format(*points, versus["run"])
        interval = f"{100 * run['accuracy_low']:.1f} to {100 * run['accuracy_high']:.1f}"
        accuracy, coverage = (f"{100 * run[key]:.1f}" for key in ("accuracy", "coverage"))
        cost = [f"{run['tokens']:.0f}", f"{run['seconds']:.1f}"]
        rows.append([name, run["split"], accuracy, interval, difference, coverage, *cost])
    return markdown(rows)


def verifiers_table(diagnostics: Mapping[str, Row]) -> str:
    rows = [["verifier", "final AUROC", "Brier score by step", "score variance by difficulty"]]
    for name, found in diagnostics.items():
        brier = ", ".join(f"{score:.3f}" for score in found["brier"].values())
        variances = ", ".join(f"{k} {v:.4f}" for k, v in found["variance_by_difficulty"].items())
        rows.append([name, _figure(found["final_auroc"]), brier, variances])
    return markdown(rows)


def uncertainty_table(diagnostics: Mapping[str, Row]) -> str:
    rows = [["verifier", "inputs", "standard deviation", "AUROC against familiar"]]
    for name, found in diagnostics.items():
        for kind, figures in (found["uncertainty"] or {}).items():
            rows.append([name, kind, _figure(figures["deviation"]), _figure(figures["auroc"])])
    return markdown(rows)


def embedders_table(embedders: Mapping[str, Row]) -> str:
    rows = [["embedder", "pairs", "correlation before", "after"]]
    for name, found in embedders.items():
        rows.append(
            [name, str(found["held_out_pairs"]), *map(_figure, found["correlation"].values())]
        )
    return markdown(rows)


def _figure(value: float | None) -> str:
    return "" if value is None else f"{value:.3f}"


def redundancy_table(metrics: Mapping[str, Row]) -> str:
    rows = [["run", "merge", "similarity degree"]]
    for name, run in metrics.items():
        if degree := run["similarity_degree"]:
            rows.append([name, run["settings"].get("merge", "exact"), f"{degree:.2f}"])
    return markdown(rows)


def markdown(rows: list[list[str]]) -> str:
    """A table that also reads well as plain text."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join(f"| {' | '.join(map(str.ljust, line, widths))} |\n" for line in lines)
