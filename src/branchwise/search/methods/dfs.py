"""Depth-first search, pruned by ratio and by value (TS-LLM, appendix D.4)."""

import math

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree

ROUNDS = 1000


@method(needs_verifier=True, reads=[*SELECTING, *WIDTHS, "rounds", "prune_ratio", "prune_value"])
def dfs(tree: Tree) -> Search[list[Node]]:
    settings = tree.settings
    floor = -math.inf if settings.prune_value is None else settings.prune_value
    stack, rounds = [tree.root], 0
    solutions: list[Node] = []
    while stack and len(solutions) < (settings.n or 1):
        node = stack.pop()
        if node.finished:
            solutions.append(node)
        elif rounds < (settings.rounds or ROUNDS):
            rounds += 1
            children = yield from tree.expand([node])
            dropped = int(settings.prune_ratio * len(children))
            kept = [c for c in tree.select(children, len(children) - dropped) if c.value >= floor]
            tree.prune({*children} - {*kept})
            stack += reversed(kept)
    return solutions
