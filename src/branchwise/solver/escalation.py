"""Escalation: a problem moves on to a costlier search only while its answer is unsure."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from branchwise.solver.judging import withheld
from branchwise.solver.results import Result, Tokens
from branchwise.solver.supply import Handed
from branchwise.solver.trees import SavedTree
from branchwise.tasks.problem import Problem

KEYS = ("escalate_below", "least_confidence", "efforts")  # are the whole's, and no tier's
METHOD = "escalate"  # as results and the server call it
BATCHES_AT_ONCE = 8  # of one tier; fewer would leave its batches half empty for longer


@dataclass(eq=False)
class Ascent:
    """One problem's way through the tiers."""

    index: int
    problem: Problem
    results: dict[str, Result] = field(default_factory=dict)  # by tier
    handed: dict[object, Handed] = field(default_factory=lambda: defaultdict(dict))  # by models

    def goes_on(self, thresholds: Sequence[float]) -> bool:
        if len(self.results) > len(thresholds):
            return False
        below = thresholds[len(self.results) - 1]
        return bool(moves_on([*self.results.values()][-1].confidence or 0.0, below))

    def result(self, least_confidence: float) -> Result:
        """That of the last tier that has an answer, with the cost of all."""
        results = self.results
        name = next((n for n in reversed(results) if results[n].answer is not None), [*results][-1])
        spent = {tier: one.tokens for tier, one in results.items()}
        # What a tier was handed is neither sampled nor read again.
        spent = {t: replace(own, unique=min(own.unique, own.sampled)) for t, own in spent.items()}
        tree = results[name].tree
        whole = replace(
            results[name],
            tier=name,
            tiers=spent,
            tokens=Tokens(*map(sum, zip(*map(astuple, spent.values()), strict=True))),
            tree=tree and SavedTree(tree | {"tier": name}),
            replayed=sum(one.replayed for one in results.values()),
            replayed_seconds=sum(one.replayed_seconds for one in results.values()),
        )
        return withheld(whole, least_confidence)


def moves_on(confidence: Any, below: float) -> Any:
    """Also of an array."""
    return confidence < (math.inf if below == 1 else below)


Tier = Callable[[Sequence[Ascent]], Iterable[tuple[int, Result]]]  # by position, as they end


def ascents(
    tiers: Mapping[str, tuple[Tier, int]], thresholds: Sequence[float], problems: Iterable[Problem]
) -> Iterator[Ascent]:
    """Each as it ends. Every tier comes with its batch size."""
    names = [*tiers]
    waiting: list[list[Ascent]] = [[] for _ in names]

    def run(level: int, least: int) -> Iterator[Ascent]:
        solve, batch = tiers[names[level]]
        if len(waiting[level]) < max(least * batch, 1):
            return
        own, waiting[level] = waiting[level], []
        for position, result in solve(own):
            (ascent := own[position]).results[names[level]] = result
            if ascent.goes_on(thresholds):
                waiting[level + 1].append(ascent)
            else:
                yield ascent

    for index, problem in enumerate(problems):
        waiting[0].append(Ascent(index, problem))
        for level in range(len(names)):
            yield from run(level, BATCHES_AT_ONCE)
    for level in range(len(names)):
        yield from run(level, 0)
