"""Depth-first search, pruned by ratio and by value (TS-LLM, appendix D.4)."""

import math

from pydantic import Field

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.settings import Settings

ROUNDS = 1000


class Options(Settings):
    prune_ratio: float = Field(0.7, ge=0, lt=1)
    """The share of each node's children that is dropped."""
    prune_value: float | None = None
    """The least value that a child needs to be kept."""


@method(options=Options, needs_verifier=True, reads=[*SELECTING, *WIDTHS, "rounds"])
def dfs(tree: Tree) -> Search[list[Node]]:
    settings = tree.settings
    floor = -math.inf if tree.options.prune_value is None else tree.options.prune_value
    stack, rounds = [tree.root], 0
    solutions: list[Node] = []
    while stack and len(solutions) < (settings.n or 1):
        node = stack.pop()
        if node.finished:
            solutions.append(node)
        elif rounds < (settings.rounds or ROUNDS):
            rounds += 1
            children = yield from tree.expand([node])
            dropped = int(tree.options.prune_ratio * len(children))
            kept = [c for c in tree.select(children, len(children) - dropped) if c.value >= floor]
            tree.prune({*children} - {*kept})
            stack += reversed(kept)
    return solutions
