"""How each rule's accuracy grows with the number of samples, from one pool of them.

A rule at n is averaged over ways to pick n of a problem's samples. For `pass` and `best` that
average is exact. For votes it is over orders of the samples: all orders of a small pool.
"""

import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import numpy as np

from branchwise.files import Row
from branchwise.reports.statistics import Groups, accuracy_interval, normal_interval, with_interval
from branchwise.search.voting import parties
from branchwise.tasks.samples import Sample

SAMPLES_COUNTED = 1 << 14  # for a problem and rule, over all orders
Weigh = Callable[[np.ndarray], np.ndarray]


def curves(
    problems: Sequence[Sequence[Sample]],
    equivalent: Callable[[str, str], bool],
    weigh: Weigh = np.asarray,
    groups: Groups = None,
) -> list[Row]:
    """A row for each rule and n."""
    return points_of(solved_by_rule(problems, equivalent, weigh), problems, groups)


def solved_by_rule(
    problems: Sequence[Sequence[Sample]], equivalent: Callable[[str, str], bool], weigh: Weigh
) -> dict[str, np.ndarray]:
    """(problems, n): the chance of a right answer, up to the samples that every sampled one has.

    `weigh` turns scores into the weights of a vote. A problem without samples counts as wrong.
    """
    most = min(filter(None, map(len, problems)), default=0)
    scored = any(sample.score is not None for own in problems for sample in own)
    rules = ["pass", "majority", "best", "weighted"] if scored else ["pass", "majority"]
    solved = np.zeros((len(rules), len(problems), most))
    for number, samples in enumerate(problems):
        if any(sample.correct for sample in samples):
            solved[:, number] = np.stack(_chances(samples, equivalent, weigh, scored))[:, :most]
    return dict(zip(rules, solved, strict=True))


def points_of(
    solved: Mapping[str, np.ndarray], problems: Sequence[Sequence[Sample]], groups: Groups = None
) -> list[Row]:
    known = all(sample.tokens is not None for own in problems for sample in own)
    cost = fmean(fmean([sample.tokens or 0 for sample in own] or [0]) for own in problems)

    rows = []
    for (rule, own), n in itertools.product(solved.items(), range(1, solved["pass"].shape[1] + 1)):
        accuracy = float(own[:, n - 1].mean())
        low, high = accuracy_interval(own[:, n - 1], groups)
        row = {"rule": rule, "n": n, "accuracy": accuracy, "accuracy_low": low}
        row["accuracy_high"] = high
        if rule in ("best", "weighted"):
            gain = normal_interval((own - solved["majority"])[:, n - 1], groups)
            row |= with_interval("gain", gain)
        rows.append(row | ({"tokens": n * cost} if known else {}))
    return rows


def _chances(
    samples: Sequence[Sample], equivalent: Callable[[str, str], bool], weigh: Weigh, scored: bool
) -> list[np.ndarray]:
    """For each rule, the chance of a right answer with 1, 2, ... of the samples."""
    size, right = len(samples), np.array([sample.correct for sample in samples], dtype=float)
    voters = [index for index, sample in enumerate(samples) if sample.answer is not None]
    joined = parties([str(samples[index].answer) for index in voters], equivalent)
    ballots = np.zeros((size, max(joined, default=0) + 1))
    ballots[voters, joined] = 1
    found = [1 - _none_of(int(right.sum()), size), _vote(ballots, np.ones(size), right)]
    if not scored:
        return found
    scores, weights = np.full(size, -np.inf), np.zeros(size)
    scores[voters] = [samples[index].score for index in voters]
    weights[voters] = weigh(scores[voters])
    return [*found, _best(scores, right), _vote(ballots, weights, right)]


def _none_of(count: int, size: int) -> np.ndarray:
    """The chance that 1, 2, ... draws from `size` samples miss all of `count` given ones."""
    left = np.arange(size, 0, -1)
    return np.cumprod(np.maximum(left - count, 0) / left)


def _best(scores: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A score wins if it is drawn and no higher one is. Samples with equal scores share it."""
    chances, above = np.zeros(len(scores)), 0
    for score in np.unique(scores)[::-1]:
        equal = scores == score
        wins = _none_of(above, len(scores)) - _none_of(above + equal.sum(), len(scores))
        chances += wins * right[equal].mean()
        above += equal.sum()
    return chances


def _vote(ballots: np.ndarray, weights: np.ndarray, right: np.ndarray) -> np.ndarray:
    """`ballots` is (samples, answers). Answers that tie share the win."""
    orders = _orders(len(ballots))
    present = ballots[orders].cumsum(axis=1) > 0  # (orders, n, answers)
    votes = np.where(present, (ballots * weights[:, None])[orders].cumsum(axis=1), -np.inf)
    winners = present & np.isclose(votes, votes.max(axis=2, keepdims=True), rtol=1e-12, atol=0)
    rightness = right @ ballots / np.maximum(ballots.sum(axis=0), 1)
    return (winners @ rightness / np.maximum(winners.sum(axis=2), 1)).mean(axis=0)


@functools.lru_cache(maxsize=64)
def _orders(size: int) -> np.ndarray:
    """(orders, size). Where they are drawn, each sample comes first about equally often."""
    count = max(SAMPLES_COUNTED // size, 16)
    if size < 20 and math.factorial(size) <= count:
        return np.array([*itertools.permutations(range(size))])
    rng, turns = np.random.default_rng(0), min(size, count)
    circles = [rng.permutation(size) for _ in range(count // turns)]
    return np.array(
        [np.roll(one, turn * size // turns) for one in circles for turn in range(turns)]
    )
