"""Best-first search that draws a few children at a time, and returns to a node for more.

An easy problem ends after one narrow descent. Only where the descents fail does the tree widen.
"""

import math

from pydantic import Field

from branchwise.search.declaration import SELECTING, WIDTHS, method
from branchwise.search.node import Node
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.settings import Settings

ROUNDS = 200
LEAST_PROMISE = 1e-12  # as a promise of 0 could not fade
LEAST_UNSEEN = 0.01  # as a warm draw strays more often than the log-probabilities say


class Options(Settings):
    fading: float = Field(0.7, gt=0, lt=1)
    """What is left of a node's promise each time that it has been expanded."""
    good_enough: float = Field(0.8, ge=0, le=1)
    """The search ends when `n` solutions, by default one, have this score."""
    avoid_repeats: bool = False
    """Whether a node's promise is also multiplied by the chance that its next child is a new one.
    That saves tokens where few steps are possible, as in a puzzle."""


@method(options=Options, restarts=True, needs_verifier=True, reads=[*SELECTING, *WIDTHS, "rounds"])
def widening(tree: Tree) -> Search[list[Node]]:
    settings = tree.settings
    yield from tree.score([tree.root])
    promise = {tree.root: tree.probability(tree.root.value)}
    unseen: dict[Node, float] = {}  # the probability of the children that a node has not had
    seen: set[int] = set()
    solutions: list[Node] = []
    for _ in range(settings.rounds or ROUNDS):
        node = max(promise, key=lambda one: promise[one] * unseen.get(one, 1))
        promise[node] *= tree.options.fading
        drawn = yield from tree.expand([node])
        tree.prune(child for child in drawn if child.state in seen)
        children = [child for child in drawn if child.state not in seen]
        seen.update(member.state for child in children for member in child.members())
        if tree.options.avoid_repeats:
            likelihood = sum(math.exp(child.step.logprob) for child in children)
            unseen[node] = max(unseen.get(node, 1) - likelihood, LEAST_UNSEEN)
        chances = map(tree.probability, tree.select.estimates(children) if children else [])
        for child, chance in zip(children, chances, strict=True):
            if child.finished:
                solutions.append(child)
            else:
                promise[child] = max(chance, LEAST_PROMISE)
        if not promise[tree.root]:  # some verifiers have no opinion of an empty solution
            promise[tree.root] = tree.options.fading * max(promise.values())
        good = [one for one in solutions if tree.probability(one.value) >= tree.options.good_enough]
        if len(good) >= (settings.n or 1):
            break
    return solutions
