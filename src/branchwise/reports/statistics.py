"""95% intervals for accuracies and for paired differences."""

import math
from collections import defaultdict
from collections.abc import Hashable, Sequence

import numpy as np

Z = 1.959964
BOOTSTRAP_DRAWS = 10_000


def wilson_interval(accuracy: float, problems: int) -> tuple[float, float]:
    centre = accuracy + Z**2 / (2 * problems)
    margin = Z * math.sqrt(accuracy * (1 - accuracy) / problems + Z**2 / (4 * problems**2))
    scale = 1 + Z**2 / problems
    low, high = (centre - margin) / scale, (centre + margin) / scale
    return max(0.0, min(low, accuracy)), min(1.0, max(high, accuracy))


def paired_interval(new: Sequence[float], old: Sequence[float]) -> tuple[float, float, float]:
    """The mean of new − old over the same problems, and its bootstrap interval."""
    return mean_interval(np.subtract(new, old, dtype=float))


def mean_interval(figures: np.ndarray) -> tuple[float, float, float]:
    # Resampling problems is drawing counts of each distinct figure, of which there are often few.
    values, counts = np.unique(figures, return_counts=True)
    size, rng = len(figures), np.random.default_rng(0)
    parts = (rng.multinomial(size, counts / size, BOOTSTRAP_DRAWS // 100) for _ in range(100))
    low, high = np.quantile([draws @ values / size for draws in parts], [0.025, 0.975])
    return float(figures.mean()), float(low), float(high)


def normal_interval(figures: np.ndarray) -> tuple[float, float, float]:
    """As `mean_interval`, where there are too many means to bootstrap each."""
    mean, margin = figures.mean(), Z * figures.std() / math.sqrt(max(len(figures) - 1, 1))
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
