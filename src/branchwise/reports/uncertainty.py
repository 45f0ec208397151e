"""Whether a verifier's uncertainty is worth having, judged on the solutions of one run."""

from collections.abc import Callable, Iterable
from statistics import fmean

import numpy as np

from branchwise.files import Row
from branchwise.reports.statistics import auroc, mean_interval, with_interval
from branchwise.rows import CandidateRow, SolveRow

BOOTSTRAP_DRAWS = 1000


def uncertainty_figures(rows: Iterable[SolveRow]) -> Row | None:
    """None unless the solve rows are graded, and their candidates have deviations."""
    deviations, misjudged, undecided, by_problem = [], [], [], []
    right, scores, bounds = [], [], []
    for row in rows:
        own = [
            one for one in row["candidates"] if "deviation" in one and one["correct"] is not None
        ]
        if not own or row["correct"] is None:
            continue
        deviations += [one["deviation"] for one in own]
        misjudged += [(_score(one) >= 0.5) != bool(one["correct"]) for one in own]
        undecided += [-abs(_score(one) - 0.5) for one in own]
        by_problem.append(fmean(one["deviation"] for one in own))
        right.append(bool(row["correct"]))
        scores.append(_support(row, own, _score))
        bounds.append(_support(row, own, lambda one: _score(one) - one["deviation"]))
    if not by_problem:
        return None

    def finds_errors(signs: list[float]) -> float | None:
        figures, wrong = np.array(signs), np.array(misjudged)
        return auroc(figures[wrong].tolist(), figures[~wrong].tolist())

    plain, gain = _abstaining(*map(np.array, (right, scores, bounds)))
    return {
        **with_interval("deviation", mean_interval(np.array(by_problem))),
        "error_auroc": finds_errors(deviations),
        "error_auroc_of_score": finds_errors(undecided),
        "surer_half": plain,
        **with_interval("bound_gain", gain),
    }


def _score(candidate: CandidateRow) -> float:
    return candidate["score"] or 0.0


def _support(
    row: SolveRow, candidates: list[CandidateRow], worth: Callable[[CandidateRow], float]
) -> float:
    """What the solutions with the row's answer are worth, per solution drawn."""
    agreeing = (one for one in candidates if one["answer"] == row["answer"])
    return sum(max(worth(one), 0) for one in agreeing) / len(row["candidates"])


def _abstaining(
    right: np.ndarray, by_score: np.ndarray, by_bound: np.ndarray
) -> tuple[float, tuple[float, float, float]]:
    """The accuracy of the half with most support by score, and what going by the bound adds."""

    def surer_half(support: np.ndarray, problems: np.ndarray) -> float:
        order = problems[np.argsort(-support[problems], kind="stable")]
        return float(right[order[: (len(order) + 1) // 2]].mean())

    def gain(problems: np.ndarray) -> float:
        return surer_half(by_bound, problems) - surer_half(by_score, problems)

    every, rng = np.arange(len(right)), np.random.default_rng(0)
    gains = [gain(rng.choice(every, len(every))) for _ in range(BOOTSTRAP_DRAWS)]
    low, high = np.quantile(gains, [0.025, 0.975]).tolist()
    return surer_half(by_score, every), (gain(every), low, high)
