"""Which answers vote together, and with what weight."""

from collections.abc import Callable, Sequence

import numpy as np

from branchwise.search.settings import SearchSettings

Equivalent = Callable[[str, str], bool]
SUREST = 1 - 1e-6  # a probability whose odds are still finite


def parties(answers: Sequence[str], equivalent: Equivalent) -> list[int]:
    """For each answer, the number of the party that it votes with, in order of appearance."""
    leaders: list[str] = []
    numbers: dict[str, int] = {}
    for answer in dict.fromkeys(answers):
        alike = (number for number, leader in enumerate(leaders) if equivalent(leader, answer))
        numbers[answer] = next(alike, len(leaders))
        if numbers[answer] == len(leaders):
            leaders.append(answer)
    return [numbers[answer] for answer in answers]


def winner(answers: Sequence[str], weights: np.ndarray, equivalent: Equivalent) -> int:
    """The first member of the heaviest party. A tie goes to the party that appears first."""
    joined = parties(answers, equivalent)
    return joined.index(int(np.bincount(joined, weights).argmax()))


def vote_weights(
    values: np.ndarray, settings: SearchSettings, score_range: tuple[float, float]
) -> np.ndarray:
    low, high = (values.min(), values.max()) if settings.normalise == "minmax" else score_range
    weights = np.clip((values - low) / (high - low), 0, 1) if high > low else np.ones_like(values)
    if settings.normalise == "odds":
        weights = weights / (1 - np.minimum(weights, SUREST))
    return weights**settings.sharpness
