"""Train, validation and test problems, and any further sets to evaluate on."""

import itertools
import random
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, PositiveInt, StringConstraints, model_validator

from branchwise.errors import InputError
from branchwise.progress import notice
from branchwise.settings import Settings
from branchwise.tasks.cells import Columns
from branchwise.tasks.patterns import identity, pattern
from branchwise.tasks.problem import Problem
from branchwise.tasks.reading import HubSource, read_problems
from branchwise.tasks.registry import TASKS, load_task
from branchwise.tasks.task import Task

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][\w-]*$")]  # safe in a path or shell
Located = list[tuple[str, Problem]]


class DataSettings(Settings):
    files: dict[Name, str] = {}
    """A file for each split. Any name but `train`, `validation` and `test` is a further set to
    evaluate on. One that is named after a built-in task is graded as that task."""
    hub: dict[Name, HubSource] = {}
    """A Hugging Face data set for each split, in place of a file."""
    columns: Columns = Columns()
    """How to read files with unusual columns."""
    validation_size: float = Field(0.1, gt=0)
    """The problems held out of `train` if no file is named: a count, or below 1 a share."""
    test_size: float = Field(0.2, gt=0)
    """The same, for the test problems."""
    seed: int | None = Field(None, ge=0)
    """The seed of the splits, so that training can be repeated on the same test set. Unset, it is
    the workspace's `seed`."""
    group: Literal["question", "pattern"] = "question"
    """What stays on one side of a split: copies of a question, or all questions that differ only in
    names, numbers and punctuation. The sizes above count such groups."""
    per_group: PositiveInt | None = None
    """The most problems kept of each group."""
    limit: dict[Name, PositiveInt] = {}
    """The most problems kept of each split."""
    clean: bool = False
    """Whether to drop repeated, answerless and held-out training problems instead of stopping at
    them."""
    augment: bool = False
    """Whether to add the problems that the task generates to a given `train` split."""
    practice: int = Field(0, ge=0)
    """The number of examples that the task generates for pretraining."""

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
        splits["train"] = _cleaned(splits, task.needs_gold)

    # Copies of a question move together, so that holding out cannot put one on either side.
    group_of = pattern if data.group == "pattern" else identity
    groups = defaultdict(list)
    for place, problem in splits["train"]:
        groups[group_of(problem.question)].append((place, problem))
    total = len(groups)
    train = random.Random(seed).sample([own[: data.per_group] for own in groups.values()], total)
    alike = len(splits["train"]) - total
    together = f" ({alike} more are copies or twins of those; see data.group)" if alike else ""
    for name, size in (("test", data.test_size), ("validation", data.validation_size)):
        if name not in splits:
            count = int(size) if size >= 1 else max(1, round(size * total))
            if count >= len(train):
                raise InputError(
                    f"data.{name}_size: holding out {count} of {len(train)} problems leaves "
                    "none to train on" + together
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
        one + ending if problem.gold and task.checkable and not task.grader.stated(one) else one
        for one in task.demonstrations(problem)
    )
    return replace(problem, solutions=tuple(solutions))
