"""Solving many problems so that an interrupted run continues where it stopped."""

import time
from collections.abc import Sequence
from pathlib import Path

import branchwise
from branchwise.files import Journal, fingerprint
from branchwise.progress import notice, progress
from branchwise.search.settings import SearchSettings
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem


def solve_resumably(
    solver: Solver,
    problems: Sequence[Problem],
    journal_path: Path,
    label: str,
    keep_trees: bool = False,
    also: Sequence[Path] = (),
) -> Journal:
    """A journal of `row`, `tree` and `seconds` a problem. `also` are further files that matter."""
    journal = Journal(journal_path, _job(solver, problems, keep_trees, also))
    todo = [index for index in range(len(problems)) if index not in journal]
    if len(journal):
        notice(f"{label}: {len(journal)} of {len(problems)} problems are already done")
    if not todo:
        return journal
    solver.load()  # not on the clock
    with progress(label, len(problems), len(journal)) as advance:
        clock = time.perf_counter()
        for position, result in solver.as_completed(
            (problems[index] for index in todo), keep_tree=keep_trees
        ):
            seconds = time.perf_counter() - clock
            clock += seconds
            entry = {"row": result.row(), "tree": result.tree, "seconds": seconds}
            journal.add(todo[position], entry | {"siblings": result.similarity_degree})
            advance()
    return journal


def _job(
    solver: Solver, problems: Sequence[Problem], keep_trees: bool, also: Sequence[Path]
) -> str:
    """All that the results depend on. The batch size, say, may change between attempts."""
    settings = solver.settings
    names = [solver.policy, *settings.verifier, settings.outcome_verifier, settings.embedder]
    return fingerprint(
        [(problem.id, problem.question, problem.gold) for problem in problems],
        settings.model_dump(include={*SearchSettings.model_fields, "dtype"}),
        [solver.seed, keep_trees, solver.task.format.model_dump(), names],
        [type(solver.task).__qualname__, type(solver.task.grader).__qualname__],
        *(Path(name) for name in names if name and Path(name).is_dir()),
        Path(branchwise.__file__).parent,
        *also,
    )
