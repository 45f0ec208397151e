"""All runs together: the metrics, with paired differences, failures and results by difficulty."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from branchwise.errors import InputError
from branchwise.files import Row, read_jsonl
from branchwise.reports.diagnostics import DIFFICULTIES
from branchwise.reports.runs import RESULTS, groups_in, load_summary
from branchwise.reports.statistics import paired_interval, with_interval
from branchwise.solver.choosing import Showing

FAILURES = ("unsampled", "pruned", "outvoted")
MEASURES: dict[str, Callable[[Row], float]] = {
    "accuracy": lambda row: bool(row["correct"]),
    "coverage": lambda row: any(row["verdicts"]),
    "reward": lambda row: row["reward"],
}


def load_rows(folder: Path) -> list[Row]:
    """A run's rows, with only the verdicts of their candidates."""
    rows = read_jsonl(folder / RESULTS)
    for row in rows:
        row["verdicts"] = [bool(one["correct"]) for one in row.pop("candidates")]
    return rows


def collect_metrics(
    folders: Mapping[str, Path], versus: Mapping[str, str | None]
) -> dict[str, Row]:
    """Each run's summary, compared with its `versus` run, or else the first on its problems."""
    metrics = {name: load_summary(folder) for name, folder in folders.items()}
    rows = {name: load_rows(folder) for name, folder in folders.items()}
    questions = {name: {row["question"] for row in own} for name, own in rows.items()}
    for name, summary in metrics.items():
        comparable = [other for other in metrics if questions[other] == questions[name]]
        checkable = summary["accuracy"] is not None
        baseline = versus.get(name) or comparable[0]
        if baseline != name and baseline in comparable:
            summary["versus"] = {"run": baseline}
            for measure in ("accuracy", "coverage") if checkable else ("reward",):
                figures = difference(rows[name], rows[baseline], MEASURES[measure])
                summary["versus"] |= with_interval(measure, figures)
        if checkable:
            failures = Counter(row.get("failure") for row in rows[name] if is_graded(row))
            summary["failures"] = {kind: failures[kind] / failures.total() for kind in FAILURES}
            # A guided search's own candidates would make what it solves look easy.
            plain = [other for other in comparable if metrics[other].get("method") == "sample"]
            everyones = [row for other in plain or comparable for row in rows[other]]
            summary["by_difficulty"] = _by_difficulty(rows[name], everyones, MEASURES["accuracy"])
            summary["tokens_by_difficulty"] = _by_difficulty(rows[name], everyones, _sampled)
    return metrics


def difference(
    new: Sequence[Row], old: Sequence[Row], measure: Callable[[Row], float]
) -> tuple[float, float, float]:
    """New less old on the same questions, each averaged over its seeds, with a 95% interval."""
    after, before = by_question(new, measure), by_question(old, measure)
    if not (shared := after.keys() & before.keys()):
        raise InputError("no problem is graded on both sides")
    both = [*{row["question"]: row for row in new if row["question"] in shared}.values()]
    questions = [row["question"] for row in both]
    return paired_interval(
        [after[q] for q in questions], [before[q] for q in questions], groups_in(both)
    )


def is_graded(row: Row) -> bool:
    return "reward" in row or row["correct"] is not None


def by_question(rows: Sequence[Row], measure: Callable[[Row], float]) -> dict[str, float]:
    """Without the rows that are ungraded."""
    figures = defaultdict(list)
    for row in filter(is_graded, rows):
        figures[row["question"]].append(measure(row))
    return {question: fmean(own) for question, own in figures.items()}


def measure_of(rows: Sequence[Row]) -> str:
    """The entry of MEASURES that these rows are judged by."""
    return "reward" if "reward" in rows[0] else "accuracy"


def showing_in(rows: Sequence[Row]) -> Showing:
    each = by_question(rows, MEASURES[measure_of(rows)])
    return Showing.of(each, fmean(row["tokens"]["sampled"] for row in rows))


def _sampled(row: Row) -> float:
    return float(row["tokens"]["sampled"])


def _by_difficulty(
    rows: Sequence[Row], everyones: Sequence[Row], measure: Callable[[Row], float]
) -> dict[str, float]:
    """Its mean in each quarter of the problems, ranked by how many of all candidates are right."""
    ease = by_question(everyones, lambda row: fmean(row["verdicts"] or [False]))
    solved = by_question(rows, measure)
    quarters = defaultdict(list)
    ranked = sorted(filter(solved.__contains__, ease), key=lambda question: -ease[question])
    for rank, question in enumerate(ranked):
        quarters[DIFFICULTIES[len(DIFFICULTIES) * rank // len(ranked)]].append(solved[question])
    return {level: fmean(own) for level, own in quarters.items()}


def score(run: Row, end: str = "") -> float:
    """What a run is judged by: per cent solved, or the mean reward. `end` is _low or _high."""
    return float(run[f"reward{end}"] if "reward" in run else 100 * run[f"accuracy{end}"])
