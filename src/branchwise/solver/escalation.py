"""Escalation: a problem moves on to a costlier search only while its answer is unsure."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass, field, replace
from typing import Any

from branchwise.solver.judging import withheld
from branchwise.solver.results import Result, Tokens
from branchwise.solver.supply import Handed
from branchwise.solver.trees import SavedTree
from branchwise.tasks.problem import Problem

KEYS = ("escalate_below", "least_confidence", "efforts")  # are the whole's, and no tier's
METHOD = "escalate"  # as results and the server call it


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
