"""LiteSearch (Fetch's Tree Search): best-first, with fewer children where the value is high."""

import math

from pydantic import Field

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.selection import Frontier
from branchwise.search.tree import Tree
from branchwise.settings import Settings

ROUNDS = 50
TERMINALS = 5
GOOD_ENOUGH = 0.8


class Options(Settings):
    expected_accuracy: float = Field(0.95, gt=0, lt=1)
    """The wanted chance that one of a node's children succeeds."""


@method(options=Options, needs_verifier=True, reads=[*SELECTING, *WIDTHS, "rounds"])
def litesearch(tree: Tree) -> Search[list[Node]]:
    (greedy,) = yield from tree.roll_out([tree.root], greedy=True)
    greedy_value = tree.probability(greedy.value) if greedy.finished else 0.0
    yield from tree.score([tree.root])

    frontier = Frontier(tree.select)
    frontier.add([tree.root])
    terminals: list[Node] = []
    for _ in range(tree.settings.rounds or ROUNDS):
        if not frontier or (node := frontier.pop()).finished:
            break
        width = children_needed(tree, node, greedy_value)
        children = yield from tree.expand([node], [width], greedy_first=True)
        frontier.add(children)
        terminals += [child for child in children if child.finished]
        best = max((tree.probability(terminal.value) for terminal in terminals), default=0.0)
        if best > max(GOOD_ENOUGH, greedy_value - 0.01):
            break
        if len(terminals) >= (tree.settings.n or TERMINALS):
            break
    # The greedy solution is paid for, so it competes too, unless the search found it again.
    found_again = any(greedy.state == terminal.state for terminal in terminals)
    return terminals if found_again else [*terminals, greedy]


def children_needed(tree: Tree, node: Node, greedy_value: float) -> int:
    """Enough tries for one to succeed with the expected accuracy, and fewer with depth."""
    depth = node.depth + 1
    value = (tree.probability(node.value) + greedy_value / depth) / (1 + 1 / depth)
    value = min(max(value, 1e-9), 1 - 1e-9)
    tries = math.floor(math.log(1 - tree.options.expected_accuracy) / math.log(1 - value)) + 1
    return min(max(round(tries / depth), 2), tree.width(node))
