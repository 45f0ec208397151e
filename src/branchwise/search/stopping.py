"""Stopping early, once more samples are unlikely to change the vote."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from branchwise.search.tree_settings import TreeSettings
from branchwise.search.voting import parties

USUAL_LEAD, FIRST_LEAD = 0.95, 0.9


def is_settled(
    answers: Sequence[str | None],
    weights: Sequence[float],
    equivalent: Callable[[str, str], bool],
    settings: TreeSettings,
    weighted_of: int | None = None,
) -> bool:
    """`answers` are in the order of their drawing, and each has a weight from 0 to 1."""
    if settings.early_stop == "window":
        size = settings.window
        windows = (answers[end - size : end] for end in range(size, len(answers) + 1, size))
        return any(_unanimous(window, equivalent) for window in windows)
    lead = lead_probability(*top_votes(answers, weights, equivalent))
    return bool(lead >= needed_lead(settings, len(answers), weighted_of))


def needed_lead(settings: TreeSettings, drawn: int, weighted_of: int | None) -> float:
    """`weighted_of` is the most samples of a vote that scores weigh.

    Low scores would never reach a fixed threshold, so that hard problems drew every sample.
    """
    if settings.stop_confidence or not weighted_of:
        return settings.stop_confidence or USUAL_LEAD
    return FIRST_LEAD - (FIRST_LEAD - 0.5) * math.sqrt(min(drawn / weighted_of, 1))


def top_votes(
    answers: Sequence[str | None], weights: Sequence[float], equivalent: Callable[[str, str], bool]
) -> tuple[float, float]:
    """The weight of the leading answer, and of the second."""
    voters = [(a, w) for a, w in zip(answers, weights, strict=True) if a is not None]
    joined = np.array(parties([a for a, _ in voters], equivalent), dtype=int)
    second, first = np.sort(np.bincount(joined, [w for _, w in voters], 2))[-2:]
    return float(first), float(second)


def wave_size(settings: TreeSettings) -> int:
    """The number of solutions between two looks at the vote."""
    return settings.window if settings.early_stop == "window" else settings.wave


def lead_probability(first: Any, second: Any) -> Any:
    """Adaptive consistency's Beta rule: the chance that the leader would stay ahead for ever."""
    from scipy.special import betainc

    return 1 - betainc(first + 1, second + 1, 0.5)


def _unanimous(window: Sequence[str | None], equivalent: Callable[[str, str], bool]) -> bool:
    """Early-stopping self-consistency's rule."""
    stated = [answer for answer in window if answer is not None]
    return len(stated) == len(window) and not any(parties(stated, equivalent))
