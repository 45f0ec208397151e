"""Labelling work on the engine, a row a problem, resumed where an earlier attempt stopped."""

import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from branchwise.files import Row
from branchwise.journal import Journal
from branchwise.runtime.shards import current_shard
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem


def journalled(
    solver: Solver,
    problems: Sequence[Problem],
    work: Callable[[Problem, Tree], Search[Row]],
    scratch: Path,
    label: str,
) -> Journal:
    """`scratch` is named for the stage's inputs, and `label` tells its journals apart.

    Each row gains the `seconds` since the one before it.
    """
    sharing = shard.local if (shard := current_shard()) else 1  # processes on this clock

    def rows(todo: list[int]) -> Iterator[tuple[int, Row]]:
        solver.load()  # not on the clock
        clock = time.perf_counter()
        for done in solver.run((problems[i] for i in todo), work):
            seconds = time.perf_counter() - clock
            clock += seconds
            yield done.index, done.output | {"seconds": seconds / sharing}

    return Journal(scratch / label.replace(" ", "-")).fill(len(problems), label, rows)
