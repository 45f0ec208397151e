"""Labelling work on the engine, a row a problem, resumed where an earlier attempt stopped."""

from collections.abc import Callable, Sequence
from pathlib import Path

from branchwise.files import Row
from branchwise.journal import Journal
from branchwise.progress import progress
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
    journal = Journal(scratch / label.replace(" ", "-"), scratch.name)
    todo = journal.todo(len(problems))
    with progress(label, len(journal) + len(todo), len(journal)) as advance:
        for done in solver.run((problems[index] for index in todo), work) if todo else ():
            journal.add(todo[done.index], done.output)
            advance()
    return journal
