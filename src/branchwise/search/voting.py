"""Which answers vote together, and with what weight."""

from collections.abc import Callable, Hashable, Sequence

import numpy as np

from branchwise.search.tree_settings import TreeSettings

# It may have a `key` function, as a grader's has. None: only equal texts are alike.
Equivalent = Callable[[str, str], bool] | None
SUREST = 1 - 1e-6  # a probability whose odds are still finite


def parties(answers: Sequence[str], equivalent: Equivalent) -> list[int]:
    """For each answer, the number of the party that it votes with, in order of appearance.

    An answer joins the first party whose leader is like it. Two with keys need no comparison.
    """
    key_of = getattr(equivalent, "key", None) if equivalent else str
    leaders: list[str] = []
    by_key: dict[Hashable, int] = {}
    keyless: list[int] = []
    numbers: dict[str, int] = {}
    for answer in dict.fromkeys(answers):
        key = key_of(answer) if key_of else None
        last = by_key.get(key, len(leaders))
        rivals = range(last) if key is None else (number for number in keyless if number < last)
        alike = (n for n in rivals if equivalent and equivalent(leaders[n], answer))
        numbers[answer] = number = next(alike, last)
        if number == len(leaders):
            leaders.append(answer)
            if key is None:
                keyless.append(number)
            else:
                by_key[key] = number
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
    values: np.ndarray, settings: TreeSettings, score_range: tuple[float, float]
) -> np.ndarray:
    low, high = (values.min(), values.max()) if settings.normalise == "minmax" else score_range
    weights = np.clip((values - low) / (high - low), 0, 1) if high > low else np.ones_like(values)
    if settings.normalise == "odds":
        weights = weights / (1 - np.minimum(weights, SUREST))
    if settings.normalise == "logit":  # Kuang et al. 2025
        chances = np.clip(weights, 1 - SUREST, SUREST)
        weights = np.log(chances / (1 - chances) * (1 - settings.neutral) / settings.neutral)
    return np.asarray(np.sign(weights) * np.abs(weights) ** settings.sharpness)
