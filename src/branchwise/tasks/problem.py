"""A question, with what is known of its answer."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Problem:
    question: str
    gold: str | None = None
    id: str = ""
    solutions: tuple[str, ...] = ()  # worked solutions, for SFT
