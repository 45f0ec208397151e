"""Select, expand and back up, as TS-LLM's three kinds of MCTS share them (appendix C)."""

import math
from collections.abc import Iterable, Sequence

import numpy as np
from pydantic import Field, PositiveInt

from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.settings import Settings

ROUNDS = 1000


class Exploring(Settings):
    reward_span: float | None = Field(None, gt=0)
    """The width of the range of rewards that `c_init` and `c_uct` are meant for, such as 2 for
    TS-LLM's −1 and 1. Unset, it is that of the workspace's `reward.range` if a reward model
    judges, and else that of the verifier's scores."""


class PuctOptions(Exploring):
    c_base: float = Field(19652, gt=0)
    """The base of PUCT's exploration weight."""
    c_init: float = Field(3.0, ge=0)
    """The initial exploration weight of PUCT."""


class SimulationOptions(PuctOptions):
    leaves: PositiveInt = 1
    """The number of simulations in flight together. More fill the batches of a single question."""


def exploration(tree: Tree) -> float:
    """The factor that turns a constant that is meant for rewards into one for the verifier."""
    span = tree.best - tree.worst
    return float(span / (tree.options.reward_span or span))


def select_child(tree: Tree, node: Node, priors: Sequence[float] | None = None) -> Node:
    """Equation 2. An unvisited child's Q is what the verifier makes of it."""
    options, children = tree.options, node.children
    visits = sum(child.visits for child in children)
    c_puct = math.log((visits + options.c_base + 1) / options.c_base) + options.c_init
    c_puct *= exploration(tree)
    priors = priors or [child.prior for child in children]
    bounds = [
        (child.q if child.visits else estimate)
        + c_puct * prior * math.sqrt(visits) / (1 + child.visits)
        for child, prior, estimate in zip(
            children, priors, tree.select.estimates(children), strict=True
        )
    ]
    return children[bounds.index(max(bounds))]


def simulate(
    tree: Tree, root: Node, count: int, priors: Sequence[float] | None = None
) -> Search[list[Node]]:
    """Descend to up to `count` leaves, expand them together, and back up their values.

    Until then each descent counts as a loss, which steers the next one elsewhere. `priors` replace
    the root's own.
    """
    paths: dict[Node, list[Node]] = {}
    while len(paths) < min(count, tree.options.leaves):
        path = [root]
        while path[-1].children:
            path.append(select_child(tree, path[-1], priors if path[-1] is root else None))
        if path[-1] in paths:
            break
        paths[path[-1]] = path
        back_up(path, tree.worst)
        yield from tree.give_way(len(path))
    for path in paths.values():
        back_up(path, -tree.worst, visits=-1)
    yield from tree.expand([leaf for leaf in paths if leaf.expandable])
    for leaf, path in paths.items():
        back_up(path, leaf.value if leaf.viable else tree.worst)
    for path in paths.values():
        yield from tree.walked(path)
    return [*paths]


def back_up(path: Iterable[Node], value: float, visits: int = 1) -> None:
    for node in path:
        node.visits += visits
        node.total += value


def weighted_choice(tree: Tree, weights: Sequence[float]) -> int:
    chances = np.array(weights, dtype=float) + 1e-300  # priors can underflow to zero
    return int(tree.rng.choice(len(chances), p=chances / chances.sum()))
