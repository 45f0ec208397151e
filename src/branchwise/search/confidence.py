"""The chance that a search's answer is right: a logistic regression on how its vote went."""

from collections.abc import Sequence
from statistics import fmean

import numpy as np

from branchwise.rows import SolveRow, ballots_of
from branchwise.search.voting import Equivalent, parties

PENALTY = 0.02  # on the squared weights; it keeps them finite where a few problems are separable


def evidence(row: SolveRow, equivalent: Equivalent) -> list[float]:
    """Of a solve row with an answer: 1, that answer's share of the votes, and their mean score."""
    voters, ballots = zip(*ballots_of(row), strict=True)
    joined = [*zip(voters, parties(ballots, equivalent), strict=True)]
    winner = next(party for one, party in joined if one["answer"] == row["answer"])
    scores = [one["score"] or 0 for one, party in joined if party == winner]
    # One vote more than was cast, so that 2 of 2 count for less than 8 of 8.
    return [1.0, len(scores) / (len(row["candidates"]) + 1), fmean(scores)]


def confidence(row: SolveRow, weights: Sequence[float], equivalent: Equivalent) -> float:
    if row["answer"] is None:
        return 0.0
    return float(0.5 + 0.5 * np.tanh(np.dot(weights, evidence(row, equivalent)) / 2))


def fit_calibration(rows: Sequence[SolveRow], equivalent: Equivalent) -> list[float]:
    """From graded solve rows."""
    from scipy.optimize import minimize

    answered = [row for row in rows if row["answer"] is not None and row["correct"] is not None]
    inputs = np.array([evidence(row, equivalent) for row in answered]).reshape(-1, 3)
    signs = np.array([1 if row["correct"] else -1 for row in answered])

    def loss(weights: np.ndarray) -> float:
        return float(
            np.logaddexp(0, -signs * (inputs @ weights)).sum() + PENALTY * weights @ weights
        )

    return [round(float(weight), 4) for weight in minimize(loss, np.zeros(3)).x]
