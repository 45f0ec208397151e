"""Fetch's MCTS (appendix B): UCT, with leaves valued by the verifier and by rollouts."""

import math
import statistics

from pydantic import Field, PositiveInt

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.puct import Exploring, back_up, exploration
from branchwise.search.requests import Search
from branchwise.search.tree import Tree

ROUNDS = 400
TERMINALS = 10


class Options(Exploring):
    c_uct: float = Field(0.6, ge=0)
    """The exploration weight of UCT."""
    rollouts: PositiveInt = 2
    """The number of rollouts that value a leaf."""
    min_rounds: int = Field(40, ge=0)
    """The least number of iterations."""


@method(
    options=Options,
    needs_verifier=True,
    reads=[*SELECTING, *WIDTHS, "rounds"],
)
def mcts_simulate(tree: Tree) -> Search[list[Node]]:
    settings = tree.settings
    terminals: list[Node] = []
    for done in range(settings.rounds or ROUNDS):
        if done >= tree.options.min_rounds and len(terminals) >= (settings.n or TERMINALS):
            break
        path = [tree.root]
        # A new node is simulated on its first visit, and expanded on its second.
        while (node := path[-1]).expandable and (node.visits or node is tree.root):
            if node.children or (yield from tree.expand([node])):
                path.append(_select_child(tree, node))
        if node.finished and not node.visits:
            terminals.append(node)
        back_up(path, (yield from _evaluate(tree, node)))
        yield from tree.walked(path)
    return terminals


def _select_child(tree: Tree, node: Node) -> Node:
    if unvisited := [child for child in node.children if not child.visits]:
        return tree.select(unvisited, 1)[0]
    weight = tree.options.c_uct * exploration(tree)
    return max(
        node.children,
        key=lambda child: child.q + weight * math.sqrt(math.log(node.visits) / child.visits),
    )


def _evaluate(tree: Tree, node: Node) -> Search[float]:
    if not node.expandable:
        return node.value if node.finished else tree.worst
    members = node.members()
    count = tree.affordable(tree.options.rollouts)
    leaves = yield from tree.roll_out([members[number % len(members)] for number in range(count)])
    outcomes = [leaf.value if leaf.finished else tree.worst for leaf in leaves]
    return (node.value + statistics.fmean(outcomes)) / 2
