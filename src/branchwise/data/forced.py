"""Labels for a probe that ends the thinking: is an answer forced here the one that it ends in?

They need no gold answer.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path

from branchwise.data.rollouts import rollout_row
from branchwise.data.settings import StepLabelSettings
from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.search.requests import Search
from branchwise.search.tree import Tree
from branchwise.solver.resuming import journalled
from branchwise.solver.solver import Solver
from branchwise.solver.thinking_exit import looks_on
from branchwise.tasks.problem import Problem

HELD_OUT = 5  # one problem in so many, on which the probe is chosen and calibrated


def forcing(settings: StepLabelSettings) -> Row:
    """The search that records an answer at every look."""
    recording = {"thinking": True, "thinking_exit": "agreement", "exit_confidence": 1}
    return settings.sampling | recording | {"method": "sample", "n": settings.per_problem}


def label_forced(solver: Solver, problems: Sequence[Problem], scratch: Path) -> Iterator[Row]:
    def work(problem: Problem, tree: Tree) -> Search[Row]:
        rows = []
        for leaf in {leaf.state: leaf for leaf in (yield from solver.search(tree))}.values():
            row, final = rollout_row(solver, leaf), solver.judge.answer_of(leaf)
            if final is not None and (looks := looks_on(tree, row["tokens"])):
                answers = (look.answer for look in looks)
                labels = [
                    float(bool(one and solver.task.equivalent(one, final))) for one in answers
                ]
                ends = [look.tokens for look in looks]
                rows.append(row | {"step_ends": ends, "step_labels": labels, "label": labels[-1]})
        return {"rows": rows}

    journal = journalled(solver, problems, work, scratch, "forced answers")
    labelled = [
        (p, entry["rows"]) for p, entry in zip(problems, journal, strict=True) if entry["rows"]
    ]
    if len(labelled) < 2:
        raise InputError(
            "step_labels: hardly any solution thinks for exit_every tokens and then gives an "
            "answer. Check that the model can think, or change those under `sampling`"
        )
    for number, (problem, rows) in enumerate(labelled):
        split = "validation" if number % HELD_OUT == 1 else "train"
        yield from (
            {"id": problem.id, "question": problem.question, "split": split} | r for r in rows
        )


def as_rollouts(rows: Sequence[Row]) -> list[Row]:
    """Each look as a rollout of one step, so that a probe is diagnosed on what it has learned."""
    return [
        row | {"step_ends": [end], "label": label}
        for row in rows
        for end, label in zip(row["step_ends"], row["step_labels"], strict=True)
    ]
