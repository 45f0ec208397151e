"""The one rule by which anything is chosen: prompts, searches, rounds and the report's advice."""

import math
from collections.abc import Mapping
from typing import NamedTuple, TypeVar

Name = TypeVar("Name")


class Showing(NamedTuple):
    """How a candidate did, on problems other than those that it will be judged on."""

    score: float
    tokens: float = 0.0  # sampled per problem


def choose(candidates: Mapping[Name, Showing], most_tokens: float | None = None) -> Name:
    """The best within `most_tokens`, or else the cheapest. Of equals, the first wins."""
    limit = max(most_tokens or math.inf, min(one.tokens for one in candidates.values()))
    affordable = (name for name, one in candidates.items() if one.tokens <= limit)
    return max(affordable, key=lambda name: round(candidates[name].score, 9))


def cheapest_first(candidates: Mapping[Name, Showing]) -> dict[Name, Showing]:
    """For candidates that come in no order of preference."""
    return dict(sorted(candidates.items(), key=lambda one: one[1].tokens))
