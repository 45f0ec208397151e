"""How good and how steady a verifier is, on rollouts of validation problems."""

import re
from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean, pvariance

import numpy as np

from branchwise.files import Row
from branchwise.reports.statistics import auroc, aurocs_within, mean_interval, within_auroc

CALIBRATION_BINS = 10
LEAST_FOR_AN_INTERVAL = 5  # problems; a bootstrap of fewer would be far too narrow
LAST_STEP = 10  # later steps are counted with this one
DIFFICULTIES = ("easy", "medium", "hard", "very hard")  # by quarters of the share of wrong rollouts


def diagnose(scored: Sequence[Row], scrambled: Sequence[Row], excluded: str | None) -> Row:
    """`excluded` matches the questions of a kind that the verifier never saw."""
    by_step = defaultdict(list)
    for row in scored:
        for step, score in enumerate(row["scores"], 1):
            by_step[min(step, LAST_STEP)].append((score, row["label"]))
    # Rewards count as right in the upper half of their range.
    final = {y: [r["scores"][-1] for r in scored if round(r["label"]) == y] for y in (0, 1)}
    return {
        "format_version": 1,
        "rollouts": len(scored),
        "final_auroc": auroc(final[1], final[0]),
        "within_auroc": ranking_quality(scored),
        "within_auroc_interval": _interval(aurocs_within(*_last_scores(scored))),
        **_among_siblings(scored),
        "brier": {str(step): _brier(pairs) for step, pairs in sorted(by_step.items())},
        "calibration": [point for step in sorted(by_step) for point in _bins(step, by_step[step])],
        "variance_by_difficulty": _variance_by_difficulty(scored),
        "uncertainty": _uncertainty(scored, scrambled, excluded) if scrambled else None,
    }


def step_marks(row: Row) -> list[int]:
    """For each step of a rollout, a number that only paths with the same beginning share."""
    return [hash((*row["tokens"][:end],)) for end in row["step_ends"]]


def _among_siblings(scored: Sequence[Row]) -> Row:
    """How often a step that led to a right answer outscores a sibling that led to a wrong one.

    That is the choice that a tree search makes. Last steps are left out, as votes judge those too.
    """
    broods = defaultdict(list)
    for row in scored:
        before = [None, *row["steps"]]
        for at, (step, score) in enumerate(zip(row["steps"][:-1], row["scores"], strict=False)):
            broods[row["question"], at + 1, before[at]].append((step, score, round(row["label"])))
    by_depth, by_question = defaultdict(list), defaultdict(list)
    for (question, depth, _), brood in broods.items():
        right, wrong = ([one for one in brood if one[2] == label] for label in (1, 0))
        wins = [(a > b) + (a == b) / 2 for s, a, _ in right for t, b, _ in wrong if s != t]
        if wins:
            by_depth[min(depth, LAST_STEP)].append(fmean(wins))
            by_question[question].append(fmean(wins))
    each = np.array([fmean(own) for own in by_question.values()])
    return {
        "sibling_auroc": float(each.mean()) if len(each) else None,
        "sibling_auroc_interval": _interval(each),
        "sibling_auroc_by_depth": {
            str(depth): {"auroc": fmean(own), "broods": len(own)}
            for depth, own in sorted(by_depth.items())
        },
    }


def ranking_quality(scored: Sequence[Row]) -> float | None:
    """The within-problem AUROC of the rollouts' last scores."""
    return within_auroc(*_last_scores(scored))


def _interval(each: np.ndarray) -> tuple[float, float]:
    return mean_interval(each)[1:] if len(each) >= LEAST_FOR_AN_INTERVAL else (0.0, 1.0)


def _last_scores(scored: Sequence[Row]) -> tuple[list[float], list[float], list[str]]:
    last = [row["scores"][-1] for row in scored]
    return last, [row["label"] for row in scored], [row["question"] for row in scored]


def _brier(pairs: list[tuple[float, float]]) -> float:
    return fmean((score - label) ** 2 for score, label in pairs)


def _bins(step: int, pairs: list[tuple[float, float]]) -> list[Row]:
    bins = defaultdict(list)
    for score, label in pairs:
        bins[min(int(score * CALIBRATION_BINS), CALIBRATION_BINS - 1)].append((score, label))
    return [
        {"step": step, "score": fmean(s for s, _ in own), "correct": fmean(y for _, y in own)}
        | {"count": len(own)}
        for _, own in sorted(bins.items())
    ]


def _variance_by_difficulty(scored: Sequence[Row]) -> Row:
    """Fetch's figure 2d: how much the scores of one problem's correct rollouts differ."""
    by_question = defaultdict(list)
    for row in scored:
        by_question[row["question"]].append(row)
    variances = defaultdict(list)
    for rows in by_question.values():
        correct = [fmean(row["scores"]) for row in rows if round(row["label"])]
        if len(correct) > 1:
            variances[int(4 * (1 - len(correct) / len(rows)))].append(pvariance(correct))
    return {DIFFICULTIES[level]: fmean(variances[level]) for level in sorted(variances)}


def _uncertainty(scored: Sequence[Row], scrambled: Sequence[Row], excluded: str | None) -> Row:
    """By kind of input: the mean deviation, and how well it tells that kind from familiar ones."""
    deviations: dict[str, list[float]] = {"familiar": [], "excluded": []}
    for row in scored:
        kind = "excluded" if excluded and re.search(excluded, row["question"]) else "familiar"
        deviations[kind].append(fmean(row["deviations"]))
    deviations["scrambled"] = [fmean(row["deviations"]) for row in scrambled]
    familiar = deviations["familiar"]
    return {
        kind: {"deviation": fmean(own), "auroc": None if own is familiar else auroc(own, familiar)}
        for kind, own in deviations.items()
        if own
    }
