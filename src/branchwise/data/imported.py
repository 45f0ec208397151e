"""Rollouts from solutions that were sampled elsewhere, and so come as text."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from branchwise.errors import InputError
from branchwise.files import Row, read_versioned, write_json
from branchwise.progress import notice
from branchwise.solver.scoring import steps_of
from branchwise.tasks.cells import Columns
from branchwise.tasks.format import Codec
from branchwise.tasks.patterns import identity
from branchwise.tasks.problem import Problem
from branchwise.tasks.samples import read_attempts
from branchwise.tasks.task import Task

FORMAT_VERSION = 1


def rollout_of(problem: Problem, solution: str, split: str, codec: Codec) -> Row:
    steps = steps_of(solution, codec)
    return {
        "id": problem.id,
        "question": problem.question,
        "split": split,
        "checkpoint": 1,
        "solution": solution,
        "finished": True,
        "tokens": [token for step in steps for token in step.tokens],
        "step_ends": [*itertools.accumulate(len(step.tokens) for step in steps)],
    }


class Imported(NamedTuple):
    """In place of what would be sampled for one split."""

    solutions: Sequence[tuple[Problem, str]]
    split: str
    codec: Codec
    drawn: None = None  # no search may replay them as its own

    def rows(self) -> Iterator[Row]:
        for problem, solution in self.solutions:
            row = rollout_of(problem, solution, self.split, self.codec)
            yield row | {"draws": None, "logprobs": None}

    def states(self) -> Iterable[Row]:
        return ()


def samples_by_question(
    path: Path,
    task: Task,
    columns: Columns,
    train: Sequence[Problem],
    validation: Sequence[Problem],
) -> dict[str, list[str]]:
    """The distinct solutions that a file has of these problems."""
    known = {identity(problem.question): problem.question for problem in [*train, *validation]}
    found: dict[str, dict[str, None]] = defaultdict(dict)
    others = 0
    for row in read_attempts(path, task, columns):
        solutions = [one["solution"] for one in row.answered] if row.solved else row.solutions
        if question := known.get(identity(row.problem.question)):
            found[question] |= dict.fromkeys(filter(None, solutions))
        else:
            others += len(solutions)
    if not any(found.get(problem.question) for problem in train):
        raise InputError(f"{path}: none of its questions is a training problem of this workspace")
    kept = sum(map(len, found.values()))
    notice(
        f"{path}: {kept} distinct solutions of {len(found)} problems; {others} are of test "
        "problems or unknown ones, and are left out"
    )
    return {question: [*solutions] for question, solutions in found.items()}


def save_samples(path: Path, samples: Mapping[str, Sequence[str]]) -> None:
    write_json(path, {"format_version": FORMAT_VERSION, "solutions": samples})


def imported(path: Path, problems: Sequence[Problem], split: str, codec: Codec) -> Imported | None:
    """None if the saved samples have no solution of these problems."""
    samples = read_versioned(path, FORMAT_VERSION)["solutions"]
    distinct = {problem.question: problem for problem in problems}.values()
    solutions = [
        (problem, one) for problem in distinct for one in samples.get(problem.question, ())
    ]
    return Imported(solutions, split, codec) if solutions else None
