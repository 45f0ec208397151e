"""MCTS-α (TS-LLM, section 3.2.2): simulate, commit to a move, and reuse the subtree below it."""

from contextlib import suppress

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.puct import simulate, weighted_choice
from branchwise.search.requests import Search
from branchwise.search.tree import Retracing, Tree

# Appendix D.5: what makes several searches of one tree differ.
NOISE = 0.25
MOVE_TEMPERATURE = 1.0


OWN = (
    "c_base",
    "c_init",
    "reward_span",
    "leaves",
    "simulations",
    "move_temperature",
    "noise",
    "noise_alpha",
)


@method(needs_verifier=True, needs_priors=True, reads=[*SELECTING, *WIDTHS, *OWN])
def mcts_alpha(tree: Tree) -> Search[list[Node]]:
    games = tree.settings.n or 1
    solutions: list[Node] = []
    with suppress(Retracing):  # then the games so far vote
        for game in range(games):
            if game and tree.settings.trees == "cleared":
                for node in tree.nodes:
                    node.visits, node.total = 0, 0.0
                yield from tree.give_way(len(tree.nodes))
            solutions.append((yield from _play(tree, several=games > 1, last=game == games - 1)))
            yield from tree.walked(solutions[-1].path())
    return solutions


def _play(tree: Tree, several: bool, last: bool) -> Search[Node]:
    """One game, from the question to a leaf."""
    settings = tree.settings
    noise = NOISE * several if settings.noise is None else settings.noise
    temperature = settings.move_temperature
    if temperature is None:
        temperature = MOVE_TEMPERATURE * several

    node = tree.root
    while node.expandable and (node.children or (yield from tree.expand([node]))):
        priors = _noisy_priors(tree, node, noise)
        left = settings.simulations
        while left:
            left -= len((yield from simulate(tree, node, left, priors)))
        move = _choose_move(tree, node.children, temperature)
        if last:
            tree.prune(child for child in node.children if child is not move)
        node = move
    return node


def _noisy_priors(tree: Tree, node: Node, share: float) -> list[float] | None:
    if not share:
        return None
    noise = tree.rng.dirichlet([tree.settings.noise_alpha] * len(node.children))
    return [
        (1 - share) * c.prior + share * eta for c, eta in zip(node.children, noise, strict=True)
    ]


def _choose_move(tree: Tree, children: list[Node], temperature: float) -> Node:
    most_visited = max(children, key=lambda child: (child.visits, child.q))
    if not temperature:
        return most_visited
    weights = [(child.visits / most_visited.visits) ** (1 / temperature) for child in children]
    return children[weighted_choice(tree, weights)]
