"""Step labels for process reward models, from rollouts, in Math-Shepherd's way."""

import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from statistics import fmean

from branchwise.data.settings import StepLabelSettings
from branchwise.files import Row
from branchwise.search.node import Node, Step
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.solver.resuming import journalled, settle_ungraded
from branchwise.solver.solver import Solver
from branchwise.solver.supply import Supply
from branchwise.tables import outlines
from branchwise.tasks.problem import Problem


def label_steps(
    solver: Solver,
    problems: Sequence[Problem],
    labelled: Sequence[Row],
    settings: StepLabelSettings,
    scratch: Path,
) -> Iterator[Row]:
    """Some of each problem's `labelled` rollouts, with a label for every step."""
    by_question = defaultdict(list)
    for index, row in enumerate(outlines(labelled)):
        by_question[row["question"]].append(index)

    def work(problem: Problem, tree: Tree) -> Search[Row]:
        own = by_question[problem.question]
        own = random.Random(tree.root.key).sample(own, min(settings.per_problem, len(own)))
        rows = [_thinned(labelled[index], settings.most_steps) for index in own]
        paths = [tree.graft(_steps(row))[:-1] for row in rows]
        rewards: dict[int, list[float]] = {}  # by state, as solutions that begin alike share them
        supply = Supply(tree, solver.engine, solver.store, looks_ahead=False)
        reasons: list[str | None] = []  # for each rollout, why it is ungraded
        unknown: set[int] = set()  # states of which no rollout was graded

        def complete(nodes: Iterable[Node]) -> Search[None]:
            starts = {n.state: n for n in nodes if n.state not in rewards}
            rewards.update({state: [] for state in starts})
            roomy = [node for node in starts.values() if node.length < tree.max_tokens]
            origins = [node for node in roomy for _ in range(settings.completions)]
            leaves = yield from supply.to(tree.roll_out(origins))
            for origin, verdict in zip(origins, solver.judge.grade(problem, leaves), strict=False):
                reasons.append(verdict.reason)
                rewards[origin.state] += [] if verdict.reward is None else [verdict.reward]
            unknown.update(node.state for node in roomy if not rewards[node.state])

        def label(node: Node) -> float:
            return float((fmean if settings.rule == "soft" else max)(rewards[node.state] or [0.0]))

        if settings.rule == "first-error":
            sound = yield from _sound_steps(paths, [row["label"] for row in rows], complete, label)
            labels = [
                [float(at < n) for at in range(len(p))] for p, n in zip(paths, sound, strict=True)
            ]
        else:
            yield from complete(node for path in paths for node in path)
            labels = [[*map(label, path)] for path in paths]
        # The last step needs no rollout: its label is the outcome.
        return {
            "rows": [
                row | {"step_labels": [*inner, row["label"]]}
                for row, inner, path in zip(rows, labels, paths, strict=True)
                if unknown.isdisjoint(node.state for node in path)
            ],
            "graded": reasons.count(None),
            "ungraded": [*filter(None, reasons)],
        }

    journal = journalled(solver, problems, work, scratch, "step labels")
    count = solver.task.count_ungraded(sum(e["graded"] + len(e["ungraded"]) for e in journal))
    settle_ungraded(journal, count, lambda entry: entry["ungraded"])
    for entry in journal:
        yield from entry["rows"]


def _thinned(row: Row, most: int) -> Row:
    """With neighbouring steps joined, so that the rollouts cost a multiple of its length."""
    stride = math.ceil(len(row["step_ends"]) / most)
    return row | {"step_ends": row["step_ends"][::-stride][::-1]}


def _sound_steps(
    paths: Sequence[Sequence[Node]],
    outcomes: Sequence[float],
    complete: Callable[[Iterable[Node]], Search[None]],
    label: Callable[[Node], float],
) -> Search[list[int]]:
    """How many steps of each path come before its first error, by bisection (Luo et al. 2024)."""
    # Every step of a right solution can lead to the right answer.
    low = [len(path) * (outcome == 1) for path, outcome in zip(paths, outcomes, strict=True)]
    high = [len(path) for path in paths]
    while middles := {n: (low[n] + high[n]) // 2 for n in range(len(paths)) if low[n] < high[n]}:
        yield from complete(paths[n][middle] for n, middle in middles.items())
        for n, middle in middles.items():
            if label(paths[n][middle]) == 1:
                low[n] = middle + 1
            else:
                high[n] = middle
    return low


def _steps(row: Row) -> list[Step]:
    bounds = itertools.pairwise([0, *row["step_ends"]])
    return [Step(tuple(row["tokens"][start:end]), "") for start, end in bounds]
