"""Best-first search (Fetch's BFS, section 2.1): always expand the best unexpanded node."""

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.selection import Frontier
from branchwise.search.tree import Tree

ROUNDS = 50


@method(needs_verifier=True, reads=[*SELECTING, *WIDTHS, "rounds"])
def best_first(tree: Tree) -> Search[list[Node]]:
    frontier, rounds = Frontier(tree.select), 0
    frontier.add([tree.root])
    solutions: list[Node] = []
    while frontier and len(solutions) < (tree.settings.n or 1):
        node = frontier.pop()
        if node.finished:
            solutions.append(node)
            yield from tree.give_way(len(frontier))
        elif rounds < (tree.settings.rounds or ROUNDS):
            rounds += 1
            frontier.add((yield from tree.expand([node])))
        else:
            solutions += yield from tree.roll_out([node], greedy=True)
    return solutions
