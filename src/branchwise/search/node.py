"""A node of the search tree: one step, with what the models and the search know of it."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np


class Step(NamedTuple):
    tokens: tuple[int, ...]
    text: str  # only a view of the tokens
    logprob: float = 0.0  # the sum over the tokens, at temperature 1
    closed: bool = True  # False if it stopped short of a separator, and so continues below
    finished: bool = False  # True if it ends the solution
    turns: tuple[tuple[str, str], ...] = ()  # of a prompt: its roles and texts, for a chat endpoint


class Look(NamedTuple):
    """What was seen of a path's thinking, at a place where it could have been ended."""

    tokens: int  # of the solution up to there
    confidence: float  # the highest `exit_confidence` that ends it there
    answer: str | None = None  # that was forced, if the model gave one
    forced: Step | None = None  # the closing tag, the cue and that answer


class Value(NamedTuple):
    """A verifier's posterior: `mean + spread @ index`, for a standard Gaussian index."""

    mean: float
    spread: np.ndarray | None = None  # (index size,); None if the verifier has no uncertainty

    @property
    def deviation(self) -> float | None:
        return None if self.spread is None else float(np.linalg.norm(self.spread))


@dataclass(eq=False, slots=True, repr=False)
class Node:
    step: Step  # at the root: the prompt's tokens, and the question
    key: int  # seeds the draws below this node
    parent: "Node | None" = None
    index: int = 0  # in order of creation
    state: int = 0  # shared by nodes whose paths are the same steps
    tree: int = 0  # the number of its root
    depth: int = 0  # nodes below the root
    steps: int = 0  # closed steps on the path
    length: int = 0  # tokens on the path, without the prompt
    open_tokens: int = 0  # tokens since the last closed step
    expandable: bool = True

    score: Value | None = None  # the verifier's word on this very step
    value: float = 0.0  # what search ranks by: the score, over the path and the merged members
    prior: float = 1.0
    visits: int = 0
    total: float = 0.0  # the sum of the values backed up

    children: list["Node"] = field(default_factory=list)  # one a merged group
    merged: list["Node"] = field(default_factory=list)  # siblings it stands for, best first
    draws: int = 0
    pruned: bool = False
    rollout: bool = False  # sampled as part of a whole solution, and so nobody's child

    @property
    def finished(self) -> bool:
        return self.step.finished

    @property
    def viable(self) -> bool:
        """False at a dead end: a path that ran out of depth or tokens without an answer."""
        return self.expandable or self.step.finished

    @property
    def q(self) -> float:
        return self.total / self.visits if self.visits else self.value

    def members(self) -> list["Node"]:
        """This node and those merged into it, best first, without copies of the same path."""
        distinct = {self.state: self}
        for member in self.merged:
            distinct.setdefault(member.state, member)
        return list(distinct.values())

    def path(self) -> list["Node"]:
        """From the root to this node."""
        nodes = [self]
        while nodes[-1].parent is not None:
            nodes.append(nodes[-1].parent)
        return nodes[::-1]

    def tokens(self) -> list[int]:
        """The prompt and every step so far."""
        tokens: list[int] = []
        for node in self.path():
            tokens += node.step.tokens
        return tokens

    def __repr__(self) -> str:
        return f"Node({self.step.text!r}, value={self.value:.3g}, visits={self.visits})"
