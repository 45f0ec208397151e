"""How well answers' `confidence` tells the right ones from the wrong."""

import math
from collections.abc import Sequence

import numpy as np

from branchwise.files import Row

BINS = 10
SHARES_ANSWERED = (0.25, 0.5, 0.75, 1.0)


def abstaining(confidences: Sequence[float], right: Sequence[bool]) -> Row:
    """The expected calibration error, and the accuracy if only the surest answers are given."""
    order = np.argsort(confidences, kind="stable")[::-1]
    sure, correct = np.array(confidences)[order], np.array(right, dtype=float)[order]
    bins = np.minimum((sure * BINS).astype(int), BINS - 1)
    answered = []
    for share in SHARES_ANSWERED:
        least = sure[math.ceil(share * len(sure)) - 1]
        given = sure >= least
        figures = {"share": given.mean(), "least": least, "accuracy": correct[given].mean()}
        answered.append({name: float(value) for name, value in figures.items()})
    error = np.abs(np.bincount(bins, sure - correct)).sum() / len(sure)
    return {"calibration_error": float(error), "answered": answered}
