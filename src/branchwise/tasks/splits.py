"""Train, validation and test problems, and any further sets to evaluate on."""

import itertools
import random
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Self

from pydantic import Field, PositiveInt, StringConstraints, model_validator

from branchwise.errors import InputError
from branchwise.progress import notice
from branchwise.settings import Settings
from branchwise.tasks.problem import Problem
from branchwise.tasks.reading import Columns, HubSource, read_problems
from branchwise.tasks.registry import TASKS, load_task
from branchwise.tasks.task import Task

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][\w-]*$")]  # safe in a path or shell
Located = list[tuple[str, Problem]]


class DataSettings(Settings):
    files: dict[Name, str] = {}  # split -> local file
    hub: dict[Name, HubSource] = {}  # split -> Hugging Face data set
    columns: Columns = Columns()
    # Held out of train where no source is given: a count, or below 1 a share.
    validation_size: float = Field(0.1, gt=0)
    test_size: float = Field(0.2, gt=0)
    limit: dict[Name, PositiveInt] = {}  # split -> most problems kept
    # Drop repeated, answerless and held-out training problems instead of stopping at them.
    clean: bool = False
    augment: bool = False  # add the problems that the task generates to a given train split
    practice: int = Field(0, ge=0)  # examples that the task generates, for pretraining

    @model_validator(mode="after")
    def _check(self) -> Self:
        if both := self.files.keys() & self.hub.keys():
            raise ValueError(f"'{min(both)}' is in both files and hub")
        if stray := self.limit.keys() - self.splits:
            raise ValueError(f"limit names '{min(stray)}', which is no split")
        return self

    @property
    def splits(self) -> set[str]:
        return {"train", "validation", "test", *self.files, *self.hub}


def task_of_split(split: str, task: Task) -> Task:
    """A split named after a built-in task is read and graded as that task."""
    return load_task(split) if split in TASKS else task


def identity(question: str) -> str:
    """What two copies of one question share."""
    return " ".join(question.casefold().split())


def make_splits(
    task: Task, data: DataSettings, read: Mapping[str, Located], seed: int
) -> dict[str, Located]:
    """All splits, given those that were `read` from files."""
    splits = dict(read)
    for name, source in data.hub.items():
        splits[name] = list(read_problems(source, task_of_split(name, task), data.columns))
    if data.augment or "train" not in splits:
        given = {problem.question for split in splits.values() for _, problem in split}
        generated = [("generated", p) for p in task.generate() if p.question not in given]
        splits["train"] = [*splits.get("train", []), *generated]
    if not splits["train"]:
        raise InputError("data.files.train: name a file of training problems in params.yaml")
    if data.clean:
        splits["train"] = _cleaned(splits, task.checkable)

    # Copies of a question move together, so that holding out cannot put one on either side.
    copies = defaultdict(list)
    for place, problem in splits["train"]:
        copies[identity(problem.question)].append((place, problem))
    total = len(copies)
    train = random.Random(seed).sample(list(copies.values()), total)
    for name, size in (("test", data.test_size), ("validation", data.validation_size)):
        if name not in splits:
            count = int(size) if size >= 1 else max(1, round(size * total))
            if count >= len(train):
                raise InputError(
                    f"data.{name}_size: holding out {count} of {len(train)} problems leaves "
                    "none to train on"
                )
            splits[name], train = [*itertools.chain(*train[:count])], train[count:]
    splits["train"] = [
        (place, _with_demonstrations(task, p)) for place, p in itertools.chain(*train)
    ]
    return splits


def make_practice(task: Task, splits: Mapping[str, Located], count: int, seed: int) -> Located:
    held_out = {p.question for name in splits.keys() - {"train"} for _, p in splits[name]}
    examples = itertools.islice(task.practice(held_out, random.Random(seed)), count)
    return [("generated", example) for example in examples]


def _cleaned(splits: Mapping[str, Located], needs_gold: bool) -> Located:
    seen = {identity(p.question) for name in splits if name != "train" for _, p in splits[name]}
    kept = []
    for place, problem in splits["train"]:
        if (problem.gold is not None or not needs_gold) and identity(problem.question) not in seen:
            seen.add(identity(problem.question))
            kept.append((place, problem))
    notice(f"data.clean dropped {len(splits['train']) - len(kept)} training problems")
    return kept


def _with_demonstrations(task: Task, problem: Problem) -> Problem:
    """A worked solution has to state its answer, or SFT would teach the policy not to."""
    ending = f"{task.format.separator}The answer is {problem.gold}."
    solutions = (
        one + ending if task.checkable and not task.grader.stated(one) else one
        for one in task.demonstrations(problem)
    )
    return replace(problem, solutions=tuple(solutions))
