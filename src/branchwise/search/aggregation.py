"""Which answer is returned (TS-LLM, section 3.2.3)."""

from collections.abc import Callable, Sequence

import numpy as np

from branchwise.errors import InputError
from branchwise.plugins import resolve
from branchwise.search.node import Node
from branchwise.search.selection import spreads, top1_probabilities
from branchwise.search.tree import Tree
from branchwise.search.voting import vote_weights, winner


def aggregate(
    tree: Tree,
    solutions: Sequence[Node],
    answers: Sequence[str | None],
    equivalent: Callable[[str, str], bool],
) -> int | None:
    """The index of the solution to return; None if no finished solution has an answer."""
    voters = {i: a for i, a in enumerate(answers) if a is not None and solutions[i].finished}
    if not voters:
        return None
    rule = tree.aggregation
    by_score = sorted(voters, key=lambda i: -solutions[i].value)
    if rule == "best":
        return by_score[0]

    # In this order, a tie goes to the higher score.
    ranked, ballots = [solutions[i] for i in by_score], [voters[i] for i in by_score]
    weights = _users_weights(rule, ranked, ballots) if ":" in rule else _weights(tree, rule, ranked)
    return by_score[winner(ballots, weights, equivalent)]


def _users_weights(name: str, solutions: list[Node], answers: list[str]) -> np.ndarray:
    weights = np.asarray(resolve("aggregation", name, {})(solutions, answers), dtype=float)
    if weights.shape != (len(solutions),) or not np.isfinite(weights).all():
        raise InputError(f"aggregate={name} has to give one finite weight for each solution")
    return weights


def _weights(tree: Tree, rule: str, solutions: list[Node]) -> np.ndarray:
    if rule == "majority":
        return np.ones(len(solutions))
    if rule == "top1":
        return top1_probabilities(solutions, tree.rng)
    values = np.array([solution.value for solution in solutions])
    if rule == "lcb":
        values -= tree.settings.confidence * np.linalg.norm(spreads(solutions), axis=1)
    return vote_weights(values, tree.settings, (tree.worst, tree.best))
