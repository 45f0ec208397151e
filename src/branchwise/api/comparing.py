"""Results side by side, and on disk."""

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from statistics import fmean

from branchwise.errors import InputError
from branchwise.files import Row, write_jsonl
from branchwise.reports.statistics import accuracy_interval, paired_interval
from branchwise.solver.results import Result
from branchwise.tasks.patterns import groups_of


def compare(runs: Mapping[str, Sequence[Result]]) -> list[Row]:
    """A row for each run: its accuracy, and its gain over the first run, with 95% intervals."""
    first = next(iter(runs.values()), ())
    rows = []
    for name, results in runs.items():
        if [one.question for one in results] != [one.question for one in first]:
            raise InputError(f"{name} has other questions than the first run, or in another order")
        if not results or any(one.correct is None and not one.ungraded for one in results):
            raise InputError(f"{name} has no results, or some without a gold answer")
        if not (
            pairs := [
                (a, b)
                for a, b in zip(results, first, strict=True)
                if not (a.ungraded or b.ungraded)
            ]
        ):
            raise InputError(f"{name} has no problem that is graded in the first run too")
        right, baseline = ([bool(one.correct) for one in own] for own in zip(*pairs, strict=True))
        groups = groups_of(
            [one.question for one, _ in pairs], [one.group or "" for one, _ in pairs]
        )
        accuracy, (low, high) = fmean(right), accuracy_interval(right, groups)
        gain, least, most = paired_interval(right, baseline, groups)
        rows.append(
            {"run": name, "accuracy": accuracy, "accuracy_low": low, "accuracy_high": high}
            | {"gain": gain, "gain_low": least, "gain_high": most}
            | {"tokens": fmean(one.tokens.sampled for one in results)}
            | ({"ungraded": len(results) - len(pairs)} if len(pairs) < len(results) else {})
        )
    return rows


def save_results(results: Iterable[Result], file: str | os.PathLike[str]) -> None:
    """As `solve` writes them, which `curves`, `score`, `compare` and `train_verifier` read."""
    write_jsonl(Path(file), (result.row() for result in results))
