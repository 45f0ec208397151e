"""The one rule by which anything is chosen: prompts, rungs, searches and the report's advice."""

import math
from collections.abc import Mapping
from statistics import fmean, stdev
from typing import NamedTuple, Self, TypeVar

Name = TypeVar("Name")
CLEAR = 1.28  # standard errors; chance alone gives such a lead one time in ten


class Showing(NamedTuple):
    """How a candidate did, on problems other than those that it will be judged on."""

    score: float
    tokens: float = 0.0  # sampled per problem
    each: Mapping[str, float] = {}  # by question, where the score is their mean

    @classmethod
    def of(cls, each: Mapping[str, float], tokens: float) -> Self:
        return cls(fmean(each.values()) if each else 0.0, tokens, each)

    def clearly_beats(self, other: "Showing") -> bool:
        """Without the results of single problems, any lead is clear."""
        leads = [own - other.each[key] for key, own in self.each.items() if key in other.each]
        noise = stdev(leads) / math.sqrt(len(leads)) if len(leads) > 1 else 0.0
        return round(self.score - other.score - CLEAR * noise, 9) > 0


def choose(candidates: Mapping[Name, Showing], most_tokens: float | None = None) -> Name:
    """The first that the best does not clearly beat, within `most_tokens` if any is."""
    limit = max(most_tokens or math.inf, min(one.tokens for one in candidates.values()))
    affordable = {name: one for name, one in candidates.items() if one.tokens <= limit}
    best = max(affordable.values(), key=lambda one: one.score)
    return next(name for name, one in affordable.items() if not best.clearly_beats(one))


def cheapest_first(candidates: Mapping[Name, Showing]) -> dict[Name, Showing]:
    """So that a costlier candidate has to be clearly better."""
    return dict(sorted(candidates.items(), key=lambda one: one[1].tokens))
