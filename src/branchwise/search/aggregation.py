"""Which answer is returned (TS-LLM, section 3.2.3)."""

from collections.abc import Callable, Sequence

import numpy as np

from branchwise.errors import InputError
from branchwise.plugins import resolve
from branchwise.search.node import Node
from branchwise.search.selection import spreads, top1_probabilities
from branchwise.search.tree import Tree
from branchwise.search.voting import vote, vote_weights


def aggregate(
    tree: Tree,
    solutions: Sequence[Node],
    answers: Sequence[str | None],
    equivalent: Callable[[str, str], bool],
) -> int | None:
    """The index of the solution to return; None if no finished solution has an answer."""
    rule = tree.aggregation
    voters = [i for i, answer in enumerate(answers) if answer is not None and solutions[i].finished]
    # A method may return its solutions by value, which a majority must not see.
    voters.sort(key=lambda i: solutions[i].index if rule == "majority" else -solutions[i].value)
    nodes, ballots = [solutions[i] for i in voters], [str(answers[i]) for i in voters]

    def weigh(_: np.ndarray) -> np.ndarray:
        return _users_weights(rule, nodes, ballots) if ":" in rule else _weights(tree, rule, nodes)

    scores = None if rule == "majority" else [node.value for node in nodes]
    won = vote(ballots, equivalent, scores, None if rule == "best" else weigh)
    return None if won is None else voters[won]


def _users_weights(name: str, solutions: list[Node], answers: list[str]) -> np.ndarray:
    weights = np.asarray(resolve("aggregation", name, {})(solutions, answers), dtype=float)
    if weights.shape != (len(solutions),) or not np.isfinite(weights).all():
        raise InputError(f"aggregate={name} has to give one finite weight for each solution")
    return weights


def _weights(tree: Tree, rule: str, solutions: list[Node]) -> np.ndarray:
    if rule == "top1":
        return top1_probabilities(solutions, tree.rng)
    values = np.array([solution.value for solution in solutions])
    if rule == "lcb":
        values -= tree.settings.confidence * np.linalg.norm(spreads(solutions), axis=1)
    return vote_weights(values, tree.settings, (tree.worst, tree.best))
