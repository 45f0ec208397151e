"""Solving many problems so that an interrupted run continues where it stopped."""

import time
from collections.abc import Iterator, Sequence
from pathlib import Path

import branchwise
from branchwise.engine.settings import reward_format
from branchwise.files import Row, fingerprint
from branchwise.journal import Journal
from branchwise.progress import notice
from branchwise.search.settings import SearchSettings
from branchwise.shards import current_shard
from branchwise.solver.solver import Solver
from branchwise.tasks.problem import Problem

_MATTER = ("dtype", "backend", "served_as", "reward_separator")


def solve_resumably(
    solver: Solver,
    problems: Sequence[Problem],
    journal_path: Path,
    label: str,
    keep_trees: bool = False,
    also: Sequence[Path] = (),
) -> Journal:
    """A journal of `row`, `tree` and `seconds` a problem. `also` are further files that matter."""
    journal = Journal(journal_path, job_of(solver, problems, keep_trees, also))
    sharing = shard.local if (shard := current_shard()) else 1  # processes on this clock

    def entries(todo: list[int]) -> Iterator[tuple[int, Row]]:
        if len(journal):
            notice(f"{label}: {len(journal)} of {len(problems)} problems are already done")
        solver.load()  # not on the clock
        clock = time.perf_counter()
        for position, result in solver.as_completed(
            (problems[i] for i in todo), keep_tree=keep_trees
        ):
            seconds = time.perf_counter() - clock
            clock += seconds
            entry = {"row": result.row(), "tree": result.tree, "seconds": seconds / sharing}
            yield position, entry | {"siblings": result.similarity_degree}

    return journal.fill(len(problems), label, entries)


def job_of(
    solver: Solver, problems: Sequence[Problem], keep_trees: bool = False, also: Sequence[Path] = ()
) -> str:
    """All that the results depend on. The batch size, say, may change between attempts."""
    settings = solver.settings
    names = [solver.policy, *settings.verifier, settings.outcome_verifier, settings.embedder]
    names = [(reward_format(name) or [name])[-1] for name in names if name] + names
    return fingerprint(
        [(problem.id, problem.question, problem.gold) for problem in problems],
        settings.model_dump(include={*SearchSettings.model_fields, *_MATTER}),
        [solver.seed, keep_trees, solver.task.format.model_dump(), names],
        [type(solver.task).__qualname__, type(solver.task.grader).__qualname__],
        *(Path(name) for name in dict.fromkeys(names) if name and Path(name).is_dir()),
        Path(branchwise.__file__).parent,
        *also,
    )
