"""Solving many problems so that an interrupted run continues where it stopped."""

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from branchwise.files import Row, fingerprint, json_line
from branchwise.journal import Journal
from branchwise.models.revisions import model_version
from branchwise.progress import notice
from branchwise.runtime.shards import current_shard
from branchwise.search.settings import SearchSettings
from branchwise.solver.results import Result
from branchwise.solver.solver import Solver
from branchwise.sources import code_hashes
from branchwise.tasks.grading.ungraded import UngradedCount
from branchwise.tasks.problem import Problem

_MATTER = ("dtype", "backend", "served_as", "max_model_len", "reward_separator")


def solve_resumably(
    solver: Solver,
    problems: Sequence[Problem],
    journal_path: Path,
    label: str,
    keep_trees: bool = False,
) -> Journal:
    """A journal of `row`, `tree` and `seconds` a problem."""
    journal = Journal(journal_path, job := job_of(solver, problems, keep_trees), len(problems))
    sharing = shard.local if (shard := current_shard()) else 1  # processes on this clock
    if shard and solver.settings.shares_budget:  # which cannot be divided, and is left to the stage
        return journal

    def results(todo: list[int]) -> Iterator[tuple[int, Result]]:
        if not solver.settings.shares_budget:
            yield from solver.as_completed((problems[i] for i in todo), keep_tree=keep_trees)
            return
        visits = Journal(journal_path.with_name(f"{journal_path.name}.samples"), job)
        if len(visits):
            notice(f"{label}: resuming with the samples that are already drawn")
        every = [*solver.under_one_budget([*solver.problems(problems)], keep_trees, visits)]
        yield from enumerate(every[index] for index in todo)
        visits.path.unlink()

    def entries(todo: list[int]) -> Iterator[tuple[int, Row]]:
        if len(journal):
            notice(f"{label}: {len(journal)} of {len(problems)} problems are already done")
        solver.load()  # not on the clock
        ungraded = solver.task.count_ungraded(len(problems), "problems")
        clock = time.perf_counter()
        for position, result in results(todo):
            seconds = time.perf_counter() - clock
            clock += seconds
            # A replay is charged the time that sampling those tokens took.
            replaying = result.replayed * solver.pool.seconds_a_token if solver.pool else 0
            entry: Row = {"row": result.row(), "tree": result.tree, "replayed": result.replayed}
            entry["seconds"] = seconds / sharing + replaying
            yield position, entry | {"siblings": result.similarity_degree}
            ungraded.add(result.ungraded)
            if ungraded.are_too_many:  # the rest could not mend that
                return

    journal.fill(len(problems), label, entries)
    if not shard:
        count = solver.task.count_ungraded(len(problems), "problems")
        settle_ungraded(journal, count, lambda entry: [entry["row"].get("ungraded")])
    return journal


def settle_ungraded(
    journal: Journal, count: UngradedCount, reasons: Callable[[Row], Iterable[str | None]]
) -> None:
    """Tell of the ungraded, or stop if they are too many. A new attempt then does those again."""
    affected = []
    for index, entry in journal.items():
        for reason in (own := [*filter(None, reasons(entry))]):
            count.add(reason)
        affected += [index] if own else []
    if count.are_too_many:
        journal.forget(affected)
    count.settle()


def job_of(solver: Solver, problems: Sequence[Problem], keep_trees: bool = False) -> str:
    """All that the results depend on. The batch size, say, may change between attempts."""
    settings, grader = solver.settings, solver.task.grader
    models = [solver.policy] if settings.is_model(solver.policy) else []
    models += settings.models
    names = [solver.policy, *models, *settings.verifier, settings.outcome_verifier]
    own = [f"{kind.__module__}:{kind.__name__}" for kind in (type(solver.task), type(grader))]
    code = ["branchwise.solver.solver:Solver", *own, getattr(grader, "name", ""), *settings.code]
    return fingerprint(
        [json_line(vars(problem)) for problem in problems],
        settings.model_dump(include={*SearchSettings.model_fields, *_MATTER}),
        [solver.seed, keep_trees, solver.task.format.model_dump(), names],
        [type(solver.task).__qualname__, getattr(grader, "name", type(grader).__qualname__)],
        [repr(getattr(grader, "limits", None)), repr(solver.task.made_with)],
        [model_version(name) for name in models],
        code_hashes(filter(None, code)),
    )
