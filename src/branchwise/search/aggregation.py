"""Which answer is returned (TS-LLM, section 3.2.3)."""

from collections.abc import Callable, Sequence

import numpy as np

from branchwise.search.node import Node
from branchwise.search.selection import spreads, top1_probabilities
from branchwise.search.tree import Tree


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
    rule = tree.settings.aggregate or ("weighted" if tree.has_verifier else "majority")
    by_score = sorted(voters, key=lambda i: -solutions[i].value)
    if rule == "best":
        return by_score[0]

    # Each party is keyed by its best-scored member, so a tie goes to the higher score.
    votes: dict[int, float] = {}
    weights = _weights(tree, rule, [solutions[i] for i in by_score])
    for voter, weight in zip(by_score, weights, strict=True):
        party = next((i for i in votes if equivalent(voters[i], voters[voter])), voter)
        votes[party] = votes.get(party, 0.0) + weight
    return max(votes, key=votes.__getitem__)


def _weights(tree: Tree, rule: str, solutions: list[Node]) -> list[float]:
    if rule == "majority":
        return [1.0] * len(solutions)
    if rule == "top1":
        return list(top1_probabilities(solutions, tree.rng))
    values = np.array([solution.value for solution in solutions])
    if rule == "lcb":
        values -= tree.settings.confidence * np.linalg.norm(spreads(solutions), axis=1)
    if tree.settings.normalise == "minmax":
        return list((values - values.min()) / np.ptp(values) if np.ptp(values) else 1 + 0 * values)
    return [tree.probability(value) for value in values]
