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


def vote(
    ballots: Sequence[str | None],
    equivalent: Equivalent,
    scores: Sequence[float] | None = None,
    weigh: Callable[[np.ndarray], np.ndarray] | None = None,
) -> int | None:
    """The index of the winning solution; None if none has a ballot.

    Without `scores` it is a plain majority, and a tie goes to the earlier solution. With them, a
    tie goes to the higher score, and the highest wins outright unless `weigh` makes votes of them.
    """
    voters = [index for index, ballot in enumerate(ballots) if ballot is not None]
    if not voters:
        return None
    weights = np.ones(len(voters))
    if scores is not None:
        voters.sort(key=lambda index: -scores[index])
        if weigh is None:
            return voters[0]
        weights = weigh(np.array([scores[index] for index in voters]))
    joined = parties([str(ballots[index]) for index in voters], equivalent)
    return voters[joined.index(int(np.bincount(joined, weights).argmax()))]


def vote_weights(
    values: np.ndarray, settings: SearchSettings, score_range: tuple[float, float]
) -> np.ndarray:
    low, high = (values.min(), values.max()) if settings.normalise == "minmax" else score_range
    weights = np.clip((values - low) / (high - low), 0, 1) if high > low else np.ones_like(values)
    if settings.normalise == "odds":
        weights = weights / (1 - np.minimum(weights, SUREST))
    return weights**settings.sharpness
