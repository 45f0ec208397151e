"""How well answers' `confidence` tells the right ones from the wrong."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from branchwise.files import Row

BINS = 10
SHARES_ANSWERED = (0.25, 0.5, 0.75, 1.0)


def abstaining(rows: Sequence[Mapping[str, Any]]) -> Row:
    """Of solve rows: the calibration error, and the accuracy if only the surest are answered."""
    graded = [row for row in rows if not row.get("ungraded")]
    confidences = [row["confidence"] for row in graded]
    right = [bool(row["correct"]) or row["failure"] == "withheld" for row in graded]
    if not graded:
        return {}
    order = np.argsort(confidences, kind="stable")[::-1]
    sure, correct = np.array(confidences)[order], np.array(right, dtype=float)[order]
    bins = np.minimum((sure * BINS).astype(int), BINS - 1)
    answered = []
    for share in SHARES_ANSWERED:
        least = sure[math.ceil(share * len(sure)) - 1]
        surest = sure >= least
        own = {"share": surest.mean(), "least": least, "accuracy": correct[surest].mean()}
        answered.append({name: float(value) for name, value in own.items()})
    error = np.abs(np.bincount(bins, sure - correct)).sum() / len(sure)
    figures: Row = {"calibration_error": float(error), "answered": answered}
    if withheld := sum(row["status"] == "unsure" for row in graded):
        given = [row["correct"] for row in graded if row["status"] == "ok"]
        figures["withheld"] = withheld / len(graded)
        figures["accuracy_of_given"] = float(np.mean(given)) if given else None
    return figures
