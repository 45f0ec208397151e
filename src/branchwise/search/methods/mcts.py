"""Classic MCTS (TS-LLM, section 3.2.2): each descent runs to a terminal, and backs that up."""

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.puct import ROUNDS, PuctOptions, back_up, select_child
from branchwise.search.requests import Search
from branchwise.search.tree import Tree


@method(
    options=PuctOptions,
    needs_verifier=True,
    needs_priors=True,
    reads=[*SELECTING, *WIDTHS, "rounds"],
)
def mcts(tree: Tree) -> Search[list[Node]]:
    solutions: list[Node] = []
    for _ in range(tree.settings.rounds or ROUNDS):
        path = [tree.root]
        while path[-1].expandable:
            if path[-1].children or (yield from tree.expand([path[-1]])):
                path.append(select_child(tree, path[-1]))
        leaf = path[-1]
        back_up(path, leaf.value if leaf.finished else tree.worst)
        if leaf.finished and leaf.visits == 1:
            solutions.append(leaf)
        if len(solutions) == (tree.settings.n or 1):
            break
        yield from tree.walked(path)
    return solutions
