"""95% intervals for accuracies and for paired differences."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from numpy.typing import ArrayLike

Z = 1.959964
BOOTSTRAP_DRAWS = 10_000

Groups = Sequence[int] | np.ndarray | None  # for each problem, a number that its variants share


def wilson_interval(accuracy: float, problems: float, z: float = Z) -> tuple[float, float]:
    centre = accuracy + z**2 / (2 * problems)
    margin = z * math.sqrt(accuracy * (1 - accuracy) / problems + z**2 / (4 * problems**2))
    scale = 1 + z**2 / problems
    low, high = (centre - margin) / scale, (centre + margin) / scale
    return max(0.0, min(low, accuracy)), min(1.0, max(high, accuracy))


def accuracy_interval(
    solved: ArrayLike, groups: Groups = None, z: float = Z
) -> tuple[float, float]:
    """Wilson's, for as many independent problems as the groups of variants are worth."""
    solved = np.asarray(solved, dtype=float)
    return wilson_interval(float(solved.mean()), len(solved) / _design_effect(solved, groups), z)


def paired_bound(differences: np.ndarray, groups: Groups, z: float) -> float:
    """An upper bound on a mean difference of accuracy (Agresti and Min 2005).

    It adds half a problem to each way of differing, so that seeing no difference proves little.
    """
    size = len(differences) + 2
    mean = differences.sum() / size
    variance = ((differences @ differences + 1) / size - mean**2) / size
    return float(mean + z * math.sqrt(variance * _design_effect(differences, groups)))


def _design_effect(figures: np.ndarray, groups: Groups) -> float:
    """How many times the variance of the mean exceeds that of independent problems."""
    if groups is None or len(sizes := (totals := _totals(figures, groups))[:, 1]) == len(figures):
        return 1.0
    most = float(sizes @ sizes / len(figures))  # if the members of a group always agree
    if len(sizes) == 1 or not (independent := len(figures) * figures.var()):
        return most
    between = ((totals[:, 0] - sizes * figures.mean()) ** 2).sum() * len(sizes) / (len(sizes) - 1)
    return float(np.clip(between / independent, 1, most))


def _totals(figures: np.ndarray, groups: Groups) -> np.ndarray:
    """(groups, 2): each one's sum, and its size."""
    _, numbers = np.unique(range(len(figures)) if groups is None else groups, return_inverse=True)
    return np.stack([np.bincount(numbers, figures), np.bincount(numbers)], axis=1)


def paired_interval(
    new: Sequence[float], old: Sequence[float], groups: Groups = None
) -> tuple[float, float, float]:
    """The mean of new − old over the same problems, and its bootstrap interval."""
    return mean_interval(np.subtract(new, old, dtype=float), groups)


def mean_interval(figures: np.ndarray, groups: Groups = None) -> tuple[float, float, float]:
    """Groups are resampled whole. A few of them understate the spread, so they only widen it."""
    low, high = _bootstrap(_totals(figures, None))
    if groups is not None and len({*groups}) < len(figures):
        least, most = _bootstrap(_totals(figures, groups))
        low, high = min(low, least), max(high, most)
    return float(figures.mean()), low, high


def _bootstrap(totals: np.ndarray) -> tuple[float, float]:
    # Resampling is drawing counts of each distinct row, of which there are often few.
    values, counts = np.unique(totals, axis=0, return_counts=True)
    size, rng = len(totals), np.random.default_rng(0)
    parts = (rng.multinomial(size, counts / size, BOOTSTRAP_DRAWS // 100) for _ in range(100))
    sums, sizes = np.concatenate([draws @ values for draws in parts]).T
    low, high = np.quantile(sums / sizes, [0.025, 0.975])
    return float(low), float(high)


def normal_interval(figures: np.ndarray, groups: Groups = None) -> tuple[float, float, float]:
    """As `mean_interval`, where there are too many means to bootstrap each."""
    worth = max(len(figures) / _design_effect(figures, groups) - 1, 1)
    mean, margin = figures.mean(), Z * figures.std() / math.sqrt(worth)
    return float(mean), float(mean - margin), float(mean + margin)


def with_interval(name: str, figures: tuple[float, float, float]) -> dict[str, float]:
    """A figure and the ends of its interval, under the names that stored results give them."""
    return dict(zip((name, f"{name}_low", f"{name}_high"), figures, strict=True))


def auroc(positives: Sequence[float], negatives: Sequence[float]) -> float | None:
    """The chance that a positive outranks a negative; None without both."""
    if not (len(positives) and len(negatives)):
        return None
    ordered = np.sort(negatives)
    below = np.searchsorted(ordered, positives, "left") + np.searchsorted(
        ordered, positives, "right"
    )
    return float(below.mean() / (2 * len(ordered)))


def within_auroc(
    scores: Sequence[float], labels: Sequence[float], problems: Sequence[Hashable]
) -> float | None:
    """The mean AUROC of the problems that have both right and wrong solutions.

    The pooled AUROC also rewards knowing which problems are hard, which changes no answer.
    Rewards count as right in the upper half of their range.
    """
    each = aurocs_within(scores, labels, problems)
    return float(each.mean()) if len(each) else None


def aurocs_within(
    scores: Sequence[float], labels: Sequence[float], problems: Sequence[Hashable]
) -> np.ndarray:
    sides: dict[Hashable, tuple[list[float], list[float]]] = defaultdict(lambda: ([], []))
    for score, label, problem in zip(scores, labels, problems, strict=True):
        sides[problem][round(label)].append(score)
    return np.array([auroc(right, wrong) for wrong, right in sides.values() if right and wrong])
