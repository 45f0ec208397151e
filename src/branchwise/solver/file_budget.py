"""Solving problems under `file_budget`, in rounds that a journal lets a later attempt repeat."""

import itertools
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from branchwise.files import Row
from branchwise.journal import Journal
from branchwise.progress import progress
from branchwise.search.allocation import rounds
from branchwise.search.node import Node, Step, Value
from branchwise.search.requests import Request, Sample, Score, Search, relayed
from branchwise.search.tree import Tree
from branchwise.tasks.problem import Problem

if TYPE_CHECKING:
    from branchwise.solver.solver import Solver

Searched = tuple[Tree, list[Node], tuple[int, int]]  # with the tokens that the models forwarded


def share_budget(
    solver: "Solver", problems: Sequence[Problem], visits: Journal | None
) -> Iterator[Searched]:
    """In the problems' order. `visits` has, for each wave of samples, what the models said."""
    from branchwise.engine.scheduler import Job

    budget, numbers = solver.settings.file_budget or 0, itertools.count()
    trees = [solver.tree(problem.question) for problem in problems]
    askable = [tree for tree in trees if not solver.refusal(tree.root.step.tokens)]
    found: dict[Tree, list[Node]] = {tree: [] for tree in trees}
    forwarded = {tree: np.zeros(2, int) for tree in trees}

    def visit(tree: Tree, count: int, number: int) -> Search[tuple[Tree, int, Row]]:
        known = visits[number] if visits is not None and number in visits else None
        record: Row = known or {"replies": []}
        replies, before = iter(record["replies"]), tree.sampled

        def relay(request: Request) -> Search[Any]:
            if not isinstance(request, Sample | Score):
                return (yield request)
            if known:
                return _loaded(request, next(replies))
            reply = yield from solver.supplied(_asking(request), tree)
            record["replies"].append(_stored(request, reply))
            return reply

        found[tree] += yield from relayed(tree.roll_out([tree.root] * count), relay)
        tree.sampled, tree.replayed = record.setdefault("totals", (tree.sampled, tree.replayed))
        advance(tree.sampled - before)
        return tree, number, record

    with progress("tokens of the budget", budget) as advance:
        for counts in rounds(askable, budget):
            work = [(askable[index], count, next(numbers)) for index, count in counts.items()]
            jobs = (Job(visit(*one), one[0].live_paths) for one in work)
            for job, (tree, number, record) in solver.engine.run(jobs, solver.settings.batch):
                meters = job.policy_meter.tokens, job.verifier_meter.tokens
                forwarded[tree] += record.setdefault("forwarded", meters)
                if visits is not None and number not in visits:
                    visits.add(number, record)
    return ((tree, found[tree], tuple(forwarded[tree].tolist())) for tree in trees)


def _asking(request: Request) -> Search[Any]:
    return (yield request)


def _stored(request: Request, reply: Any) -> Any:
    if isinstance(request, Sample):
        return reply
    return [(mean, None if spread is None else spread.tolist()) for mean, spread in reply]


def _loaded(request: Request, stored: Any) -> Any:
    if isinstance(request, Sample):
        return [[Step(tuple(tokens), *rest) for tokens, *rest in steps] for steps in stored]
    return [Value(mean, None if spread is None else np.array(spread)) for mean, spread in stored]
