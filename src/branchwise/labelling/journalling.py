"""Labelling work on the engine, a row a problem, resumed where an earlier attempt stopped."""

from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from branchwise.files import Row
from branchwise.journal import Journal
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
    """`scratch` is named for the stage's inputs, and `label` tells its journals apart."""

    def rows(todo: list[int]) -> Iterator[tuple[int, Row]]:
        return ((one.index, one.output) for one in solver.run((problems[i] for i in todo), work))

    return Journal(scratch / label.replace(" ", "-"), scratch.name).fill(len(problems), label, rows)
