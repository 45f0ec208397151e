"""Early stopping, replayed on stored samples in the order of their drawing."""

import functools
from collections.abc import Sequence
from statistics import fmean

import numpy as np

from branchwise.files import Row
from branchwise.reports.curves import NO_PARTY, Weigh, parties_of
from branchwise.reports.statistics import Groups, accuracy_interval
from branchwise.search.settings import SearchSettings
from branchwise.search.stopping import lead_probability, needed_lead
from branchwise.search.voting import Equivalent, vote
from branchwise.tasks.samples import Sample


def adaptive_points(
    problems: Sequence[Sequence[Sample]],
    equivalent: Equivalent,
    settings: SearchSettings,
    weigh: Weigh,
    groups: Groups = None,
) -> list[Row]:
    """A row for each rule and largest number of samples n: the powers of two, and all."""
    most = min(filter(None, map(len, problems)), default=0)
    party = np.full((len(problems), most), NO_PARTY)
    scores = np.zeros(party.shape)
    for number, samples in enumerate(problems):
        if samples:
            party[number] = parties_of(samples[:most], equivalent)
            scores[number] = [sample.score or 0.0 for sample in samples[:most]]
    sizes = [n for n in range(4, most + 1) if n == most or n.bit_count() == 1]
    stops = {
        "majority-beta": dict.fromkeys(sizes, beta_stops(party, np.ones_like(scores), settings)),
        "majority-window": dict.fromkeys(sizes, window_stops(party, settings.window)),
    }
    if any(sample.score is not None for own in problems for sample in own):
        stops["weighted-beta"] = {
            n: beta_stops(party[:, :n], scores[:, :n].clip(0, 1), settings, n) for n in sizes
        }

    @functools.cache
    def is_right(number: int, drawn: int, weighted: bool) -> bool:
        ballots = [None if one == NO_PARTY else str(one) for one in party[number, :drawn].tolist()]
        won = vote(ballots, None, scores[number, :drawn].tolist() if weighted else None, weigh)
        return won is not None and bool(problems[number][won].correct)

    rows = []
    for rule, by_size in stops.items():
        for n, own in by_size.items():
            drawn = [*enumerate(np.minimum(own, n).tolist())]
            solved = [is_right(*one, rule.startswith("weighted")) for one in drawn]
            low, high = accuracy_interval(solved, groups)
            row = {"rule": rule, "n": n, "accuracy": fmean(solved)}
            row |= {"accuracy_low": low, "accuracy_high": high}
            costs = [sample.tokens for number, size in drawn for sample in problems[number][:size]]
            if None not in costs:
                row["tokens"] = sum(filter(None, costs)) / len(problems)
            rows.append(row)
    return rows


def beta_stops(
    party: np.ndarray, weights: np.ndarray, settings: SearchSettings, weighted_of: int | None = None
) -> np.ndarray:
    """The samples that each problem draws. It is the twin of `is_settled`, for all at once."""
    rows, size = np.arange(len(party)), party.shape[1]
    totals = np.zeros((len(party), party.max(initial=0) + 2))
    first, second, leader = np.zeros(len(party)), np.zeros(len(party)), np.zeros_like(rows)
    stops = np.full(len(party), size)
    for n, (own, weight) in enumerate(zip(party.T, weights.T, strict=True), 1):
        totals[rows, own] = after = totals[rows, own] + np.where(own == NO_PARTY, 0, weight)
        second = np.where(own == leader, second, np.maximum(second, np.minimum(first, after)))
        leader, first = np.where(after > first, own, leader), np.maximum(first, after)
        if n % settings.wave == 0:
            needed = needed_lead(settings, n, weighted_of)
            stops[(stops > n) & (lead_probability(first, second) >= needed)] = n
    return stops


def window_stops(party: np.ndarray, window: int) -> np.ndarray:
    stops = np.full(len(party), party.shape[1])
    for end in range(window, party.shape[1], window):
        own = party[:, end - window : end]
        stops[(stops > end) & ((own == own[:, :1]) & (own != NO_PARTY)).all(axis=1)] = end
    return stops
