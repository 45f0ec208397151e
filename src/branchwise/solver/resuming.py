"""Solving many problems so that an interrupted run continues where it stopped."""

import itertools
import math
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from branchwise.files import Row, remove
from branchwise.journal import Journal
from branchwise.progress import notice, progress
from branchwise.runtime.shards import current_shard, processes_on_this_clock
from branchwise.search.requests import Search, T
from branchwise.search.tree import Tree
from branchwise.solver.results import Result
from branchwise.solver.solver import Solver
from branchwise.solver.trees import KeepTree
from branchwise.tasks.problem import Problem
from branchwise.tasks.ungraded import UngradedCount


def solve_resumably(
    solver: Solver,
    problems: Sequence[Problem],
    journal_path: Path,
    label: str,
    keep_trees: KeepTree = False,
) -> Journal:
    """A journal of `row`, `tree` and `seconds` a problem."""
    journal = Journal(journal_path, solver.identity(problems, keep_trees))
    if current_shard() and solver.settings.shares_budget:  # which is left whole to the stage
        return journal

    def results(todo: list[int]) -> Iterator[tuple[int, Result]]:
        draws = journal_path.with_name(f"{journal_path.name}.draws")
        own = solver.with_tiers(_keeping_draws(part, draws) for part in solver.parts)
        if solver.settings.shares_budget:
            every = own.solve_many(problems, keep_tree=keep_trees)
            yield from enumerate(every[index] for index in todo)
        else:
            yield from own.as_completed((problems[i] for i in todo), keep_tree=keep_trees)
        remove(draws)

    def entries(todo: list[int]) -> Iterator[tuple[int, Row]]:
        if len(journal):
            notice(f"{label}: {len(journal)} of {len(problems)} problems are already done")
        _state_cost(solver, len(todo), label)
        ungraded = solver.task.count_ungraded(len(problems), "problems")
        for (position, result), seconds in _timed(solver, results(todo)):
            entry: Row = {"row": result.row(), "tree": result.tree, "replayed": result.replayed}
            entry["seconds"] = seconds + result.replayed_seconds
            yield position, entry | {"siblings": result.similarity_degree}
            ungraded.add(result.ungraded)
            if ungraded.are_too_many:  # the rest could not mend that
                return

    journal.fill(len(problems), label, entries)
    if not current_shard():
        count = solver.task.count_ungraded(len(problems), "problems")
        settle_ungraded(journal, count, lambda entry: [entry["row"].get("ungraded")])
    return journal


def solve_showing_progress(solver: Solver, problems: Sequence[Problem], label: str) -> list[Result]:
    """For work that needs no journal, as the store of draws is enough to resume it."""
    results = {}
    with progress(label, len(problems)) as advance:
        for index, result in solver.as_completed(problems):
            results[index] = result
            advance()
    return [results[index] for index in range(len(problems))]


def _keeping_draws(solver: Solver, folder: Path) -> Solver:
    """Under one budget or a cap, a run may end before any problem does."""
    if solver.settings.shares_budget or getattr(solver.settings, "token_cap", None):
        return solver.with_store(solver.store or solver.models.store_in(folder))
    return solver


def journalled(
    solver: Solver,
    problems: Sequence[Problem],
    work: Callable[[Problem, Tree], Search[Row]],
    scratch: Path,
    label: str,
    most_seconds: float = math.inf,
) -> Journal:
    """A stage's own `work` on each problem. Each row gains its `seconds`.

    `scratch` is named for the stage's inputs, and `label` tells its journals apart. After
    `most_seconds`, over all attempts, no further problem is begun.
    """

    def rows(todo: list[int]) -> Iterator[tuple[int, Row]]:
        earlier = {} if math.isinf(most_seconds) else {i: e["seconds"] for i, e in journal.items()}
        end = time.perf_counter() + most_seconds - sum(earlier.values())
        _state_cost(solver, len(todo), label)
        begun = max(earlier, default=0)
        due = itertools.takewhile(lambda i: i <= begun or time.perf_counter() < end, todo)
        for done, seconds in _timed(solver, solver.run((problems[i] for i in due), work)):
            yield done.index, done.output | {"seconds": seconds + done.tree.replayed_seconds}

    journal = Journal(scratch / label.replace(" ", "-"), solver.models.identity)
    return journal.fill(len(problems), label, rows)


def _state_cost(solver: Solver, problems: int, label: str) -> None:
    for name, tier in solver.tiers.items():
        _state_cost(tier, problems, f"{label}, tier '{name}'")
    if solver.tiers or not (problems and solver.engine.policy.is_paid):
        return
    most, cap = solver.settings.most_sampled(problems), getattr(solver.settings, "token_cap", None)
    sampled = f"at most {most:,} tokens" if most else "tokens without a limit, as it has no budget"
    capped = f"It stops at {cap:,} tokens, with prompts" if cap else "To cap it, set token_cap"
    notice(f"{label}: this run may be paid for, and samples {sampled}. {capped}.")


def _timed(solver: Solver, items: Iterator[T]) -> Iterator[tuple[T, float]]:
    """Each with the seconds since the one before it."""
    solver.load()  # not on the clock
    clock = time.perf_counter()
    for item in items:
        seconds = time.perf_counter() - clock
        clock += seconds
        yield item, seconds / processes_on_this_clock()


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
