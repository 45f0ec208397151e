"""How each rule's accuracy grows with the number of samples, from one pool of them.

A rule at n is averaged over ways to pick n of a problem's samples. For `pass` and `best` that
average is exact. For votes it is over orders of the samples: all orders of a small pool.
"""

import functools
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

import numpy as np

from branchwise.files import Row
from branchwise.reports.statistics import Groups, accuracy_interval, normal_interval, with_interval
from branchwise.search.voting import Equivalent, parties
from branchwise.tasks.samples import Sample

SAMPLES_COUNTED = 1 << 14  # for a problem and rule, over all orders
ALL_COUNTED = 1 << 25  # for all problems, whose mean needs fewer orders of each
COUNTED_AT_ONCE = 1 << 19
NO_PARTY = -1  # of a sample without an answer
TIE = 1e-12  # the share by which sums of equal weights may differ
Weigh = Callable[[np.ndarray], np.ndarray]


def curves(
    problems: Sequence[Sequence[Sample]],
    equivalent: Equivalent,
    weigh: Weigh = np.asarray,
    groups: Groups = None,
) -> list[Row]:
    """A row for each rule and n."""
    return points_of(solved_by_rule(problems, equivalent, weigh), problems, groups)


def solved_by_rule(
    problems: Sequence[Sequence[Sample]], equivalent: Equivalent, weigh: Weigh
) -> dict[str, np.ndarray]:
    """(problems, n): the chance of a right answer, up to the samples that every sampled one has.

    `weigh` turns scores into the weights of a vote. A problem without samples counts as wrong.
    """
    most = min(filter(None, map(len, problems)), default=0)
    scored = any(sample.score is not None for own in problems for sample in own)
    rules = ["pass", "majority", "best", "weighted"] if scored else ["pass", "majority"]
    solved = np.zeros((len(rules), len(problems), most))
    by_size = defaultdict(list)
    for number, samples in enumerate(problems):
        if any(sample.correct for sample in samples):
            by_size[len(samples)].append(number)
    counted = min(SAMPLES_COUNTED, ALL_COUNTED // max(len(problems), 1))
    rng = random.Random(0)
    for size, numbers in by_size.items():
        orders = _orders(size, counted)
        at_once = max(COUNTED_AT_ONCE // orders.size, 1)
        for start in range(0, len(numbers), at_once):
            some = numbers[start : start + at_once]
            pools = [problems[number] for number in some]
            if counted < SAMPLES_COUNTED:  # or few orders would favour the same places in all
                pools = [rng.sample(pool, size) for pool in pools]
            found = _chances(pools, equivalent, weigh if scored else None, orders)
            solved[:, some] = np.stack(found)[:, :, :most]
    return dict(zip(rules, solved, strict=True))


def parties_of(samples: Sequence[Sample], equivalent: Equivalent) -> list[int]:
    joined = iter(parties([one.answer for one in samples if one.answer is not None], equivalent))
    return [NO_PARTY if sample.answer is None else next(joined) for sample in samples]


def points_of(
    solved: Mapping[str, np.ndarray], problems: Sequence[Sequence[Sample]], groups: Groups = None
) -> list[Row]:
    known = all(sample.tokens is not None for own in problems for sample in own)
    cost = fmean(fmean([sample.tokens or 0 for sample in own] or [0]) for own in problems)
    groups = None if groups is None else np.asarray(groups)

    rows = []
    for (rule, own), n in itertools.product(solved.items(), range(1, solved["pass"].shape[1] + 1)):
        accuracy = float(own[:, n - 1].mean())
        low, high = accuracy_interval(own[:, n - 1], groups)
        row = {"rule": rule, "n": n, "accuracy": accuracy, "accuracy_low": low}
        row["accuracy_high"] = high
        if rule in ("best", "weighted"):
            gain = normal_interval(own[:, n - 1] - solved["majority"][:, n - 1], groups)
            row |= with_interval("gain", gain)
        rows.append(row | ({"tokens": n * cost} if known else {}))
    return rows


def _chances(
    pools: Sequence[Sequence[Sample]],
    equivalent: Equivalent,
    weigh: Weigh | None,
    orders: np.ndarray,
) -> list[np.ndarray]:
    """For each rule, (problems, n). The pools are of one size, and so is every array here."""
    party = np.array([parties_of(pool, equivalent) for pool in pools])
    right = np.array([[sample.correct for sample in pool] for pool in pools], dtype=float)
    votes, rightness = party != NO_PARTY, _mean_of_equals(right, party + 1)
    passed = 1 - _none_of(right.sum(axis=1, keepdims=True), right.shape[1])
    found = [passed, _vote(party, np.ones_like(right), rightness, orders)]
    if not weigh:
        return found
    scores = np.array([[sample.score or 0.0 for sample in pool] for pool in pools])
    weights = np.zeros_like(scores)
    for row in np.flatnonzero(votes.any(axis=1)):
        weights[row, votes[row]] = weigh(scores[row, votes[row]])
    best = _best(np.where(votes, scores, -np.inf), right)
    return [*found, best, _vote(party, weights, rightness, orders)]


def _mean_of_equals(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    """Each value's mean over those in its row with its label, a number up to the row's length."""
    cells = labels + (labels.shape[1] + 1) * np.arange(len(labels))[:, None]
    return np.bincount(cells.ravel(), values.ravel())[cells] / np.bincount(cells.ravel())[cells]


def _none_of(count: int | np.ndarray, size: int) -> np.ndarray:
    """The chance that 1, 2, ... draws from `size` samples miss all of `count` given ones."""
    left = np.arange(size, 0, -1)
    return np.cumprod(np.maximum(left - count, 0) / left, axis=-1)


def _best(scores: np.ndarray, right: np.ndarray) -> np.ndarray:
    """A score wins if it is drawn and no higher one is. Samples with equal scores share it."""
    order, size = np.argsort(-scores, axis=1), scores.shape[1]
    scores, right = (np.take_along_axis(one, order, axis=1) for one in (scores, right))
    shared = _mean_of_equals(right, np.cumsum(scores != np.roll(scores, 1, axis=1), axis=1))
    chances = np.zeros_like(right)
    for rank in np.flatnonzero(shared.any(axis=0)).tolist():
        chances += np.outer(shared[:, rank], _none_of(rank, size) - _none_of(rank + 1, size))
    return chances


def _vote(
    party: np.ndarray, weights: np.ndarray, rightness: np.ndarray, orders: np.ndarray
) -> np.ndarray:
    """The twin of `voting.vote`, for all orders at once. Parties that tie share the win."""
    if (weights < 0).any():
        return _signed_vote(party, weights, rightness, orders)
    rows, shape = np.arange(len(party))[:, None], (len(party), len(orders))
    totals = np.full((*shape, party.max() + 2), -np.inf)  # the last is that of no party
    top, leaders, merit = np.full(shape, -np.inf), np.zeros(shape), np.zeros(shape)
    chances = np.zeros_like(weights)
    for n, drawn in enumerate(orders.T):
        cell = rows, np.arange(len(orders)), party[:, drawn]
        before = totals[cell]
        after = np.where(cell[2] == NO_PARTY, -np.inf, np.maximum(before, 0) + weights[:, drawn])
        overtakes = after > top * (1 + TIE)
        joins = (after >= top * (1 - TIE)) & (before < top * (1 - TIE))
        leaders = np.where(overtakes, 1, leaders + joins)
        merit = np.where(overtakes, rightness[:, drawn], merit + joins * rightness[:, drawn])
        totals[cell], top = after, np.maximum(top, after)
        chances[:, n] = (merit / np.maximum(leaders, 1)).mean(axis=1)
    return chances


def _signed_vote(
    party: np.ndarray, weights: np.ndarray, rightness: np.ndarray, orders: np.ndarray
) -> np.ndarray:
    """Slower, as a vote against the leader means that all parties have to be looked at again."""
    rows, shape = np.arange(len(party))[:, None], (len(party), len(orders), party.max() + 2)
    totals, merits = np.full(shape, -np.inf), np.zeros(shape)
    chances = np.zeros_like(weights)
    for n, drawn in enumerate(orders.T):
        cell = rows, np.arange(len(orders)), party[:, drawn]
        totals[cell] = np.nan_to_num(totals[cell], neginf=0) + weights[:, drawn]
        merits[cell] = rightness[:, drawn]
        standing = totals[..., :-1]
        leads = np.isfinite(standing) & (standing >= standing.max(axis=2, keepdims=True) - TIE)
        won = (merits[..., :-1] * leads).sum(axis=2) / np.maximum(leads.sum(axis=2), 1)
        chances[:, n] = won.mean(axis=1)
    return chances


@functools.lru_cache(maxsize=64)
def _orders(size: int, counted: int) -> np.ndarray:
    """(orders, size). Where they are drawn, each sample comes first about equally often."""
    count = max(counted // size, 16)
    if size < 20 and math.factorial(size) <= count:
        return np.array([*itertools.permutations(range(size))])
    rng, turns = np.random.default_rng(0), min(size, count)
    circles = [rng.permutation(size) for _ in range(count // turns)]
    return np.array(
        [np.roll(one, turn * size // turns) for one in circles for turn in range(turns)]
    )
