"""A question, with what is known of its answer."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Problem:
    question: str
    gold: str | None = None
    id: str = ""
    solutions: tuple[str, ...] = ()  # worked solutions, for SFT
    accepted: tuple[str, ...] = ()  # answers that are as right as the gold
    data: dict[str, Any] = field(default_factory=dict, compare=False)  # its row's other columns
    group: str = ""  # shared by the variants of one problem, where the file says which they are
