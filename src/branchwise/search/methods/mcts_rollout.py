"""MCTS-Rollout (TS-LLM, section 3.2.2): AlphaZero's simulations, always from the question."""

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.puct import ROUNDS, SimulationOptions, simulate
from branchwise.search.requests import Search
from branchwise.search.tree import Tree


@method(
    options=SimulationOptions,
    needs_verifier=True,
    needs_priors=True,
    reads=[*SELECTING, *WIDTHS, "rounds"],
)
def mcts_rollout(tree: Tree) -> Search[list[Node]]:
    solutions: list[Node] = []
    yield from tree.expand([tree.root])
    left, wanted = tree.settings.rounds or ROUNDS, tree.settings.n or 1
    while left and len(solutions) < wanted:
        leaves = yield from simulate(tree, tree.root, left)
        solutions += [leaf for leaf in leaves if leaf.finished and leaf.visits == 1]
        left -= len(leaves)
    return solutions[:wanted]
