"""Independent samples: self-consistency, best-of-N or weighted voting, by the aggregation."""

from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree

SAMPLES = 16


def sample(tree: Tree) -> Search[list[Node]]:
    if tree.settings.n or not tree.settings.budget:
        return (yield from tree.roll_out([tree.root] * (tree.settings.n or SAMPLES)))
    solutions: list[Node] = []
    while tree.tokens_left > 0:  # a budget without n asks for as many as it pays for
        solutions += yield from tree.roll_out([tree.root] * SAMPLES)
    return solutions
