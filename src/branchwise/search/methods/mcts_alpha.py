"""MCTS-α (TS-LLM, section 3.2.2): simulate, commit to a move, and reuse the subtree below it."""

from contextlib import suppress

from pydantic import Field, PositiveInt

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.puct import (
    SimulationOptions,
    simulate,
    weighted_choice,
)
from branchwise.search.requests import Search
from branchwise.search.tree import Retracing, Tree

# Appendix D.5: what makes several searches of one tree differ.
NOISE = 0.25
MOVE_TEMPERATURE = 1.0


class Options(SimulationOptions):
    simulations: PositiveInt = 5
    """The number of simulations per move."""
    move_temperature: float | None = Field(None, ge=0)
    """The temperature at which a move is drawn from the visit counts. Unset, it is 0, or 1 if `n`
    is above 1."""
    noise: float | None = Field(None, ge=0, le=1)
    """The share of Dirichlet noise in the root's priors. Unset, it is 0, or 0.25 if `n` is above
    1."""
    noise_alpha: float = Field(0.3, gt=0)
    """The concentration of that noise."""


@method(
    options=Options,
    clears_trees=True,
    needs_verifier=True,
    needs_priors=True,
    reads=[*SELECTING, *WIDTHS],
)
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
    noise = NOISE * several if tree.options.noise is None else tree.options.noise
    temperature = tree.options.move_temperature
    if temperature is None:
        temperature = MOVE_TEMPERATURE * several

    node = tree.root
    while node.expandable and (node.children or (yield from tree.expand([node]))):
        priors = _noisy_priors(tree, node, noise)
        left = tree.options.simulations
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
    noise = tree.rng.dirichlet([tree.options.noise_alpha] * len(node.children))
    return [
        (1 - share) * c.prior + share * eta for c, eta in zip(node.children, noise, strict=True)
    ]


def _choose_move(tree: Tree, children: list[Node], temperature: float) -> Node:
    most_visited = max(children, key=lambda child: (child.visits, child.q))
    if not temperature:
        return most_visited
    weights = [(child.visits / most_visited.visits) ** (1 / temperature) for child in children]
    return children[weighted_choice(tree, weights)]
