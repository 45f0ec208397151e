"""Train, validation and test problems, and any further sets to evaluate on."""

import bisect
import itertools
import random
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, NamedTuple, Self

from pydantic import Field, PositiveInt, StringConstraints, model_validator

from branchwise.errors import InputError
from branchwise.files import fingerprint
from branchwise.progress import notice
from branchwise.settings import Settings
from branchwise.tasks.cells import Columns
from branchwise.tasks.ledger import Ledger
from branchwise.tasks.patterns import Grouping, Keys, groups_of, identity
from branchwise.tasks.problem import Problem
from branchwise.tasks.reading import HubSource, read_problems, refuse_faults
from branchwise.tasks.registry import TASKS, load_task
from branchwise.tasks.task import Task

Name = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9][\w-]*$")]  # safe in a path or shell
Located = list[tuple[str, Problem]]


class Placed(NamedTuple):
    split: str
    place: str
    problem: Problem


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
    group: Grouping | None = None
    """What stays on one side of a split: copies of a `question`, or all questions with one
    `pattern`, which differ only in names, numbers and punctuation. If it is set, the sizes above
    count such groups. Unset, it is `pattern`, except for generated problems and for a pattern that
    most problems share."""
    per_group: PositiveInt | None = None
    """The most problems kept of each group."""
    limit: dict[Name, PositiveInt] = {}
    """The most problems kept of each split."""
    clean: bool = False
    """Whether to drop problems that cannot be graded, and training problems that are repeated or
    like a held-out one, instead of stopping at them."""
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

    def drawing(self, seed: int) -> str:
        """Of the settings whose change asks for new splits."""
        given = sorted({"validation", "test"} & {*self.files, *self.hub})
        return fingerprint(seed, self.group, self.test_size, self.validation_size, given)


def task_of_split(split: str, task: Task) -> Task:
    """A split named after a built-in task is read and graded as that task."""
    return load_task(split) if split in TASKS else task


def make_splits(
    task: Task,
    data: DataSettings,
    read: Mapping[str, Located],
    seed: int,
    ledger: Ledger | None = None,
) -> dict[str, Located]:
    """All splits, given those that were `read` from files. The `ledger` gains the new problems."""
    splits = dict(read)
    for name, source in data.hub.items():
        splits[name] = list(read_problems(source, task_of_split(name, task), data.columns))
    for name, own in splits.items():
        splits[name] = _gradable(own, task_of_split(name, task), data.clean)
    is_generated = "train" not in splits
    if data.augment or is_generated:
        given = {problem.question for split in splits.values() for _, problem in split}
        generated = [("generated", p) for p in task.generate() if p.question not in given]
        splits["train"] = [*splits.get("train", []), *generated]
    if not splits["train"]:
        raise InputError("data.files.train: name a file of training problems in params.yaml")
    questions = [problem.question for split in splits.values() for _, problem in split]
    ledger = ledger if ledger and not is_generated else Ledger()  # which are the same each time
    keys = Keys(questions, data.group or ("question" if is_generated else None), ledger.has_parted)
    shown = {keys(example.question) for example in task.format.examples[: task.format.shots]}
    if data.clean:
        splits["train"] = _cleaned(splits["train"], task.needs_gold)
        _drop_variants(splits, keys)

    splits |= _divided(splits, data, keys, shown, ledger, seed)
    splits["train"] = [(place, _with_demonstrations(task, p)) for place, p in splits["train"]]
    _check_apart({name: own[: data.limit.get(name)] for name, own in splits.items()}, keys, shown)
    return splits


def _divided(
    splits: Mapping[str, Located],
    data: DataSettings,
    keys: Keys,
    shown: set[str],
    ledger: Ledger,
    seed: int,
) -> dict[str, Located]:
    """The training problems, less those that are held out as the splits that have no file."""

    def by_age(located: Located) -> Located:
        return sorted(located, key=lambda one: ledger.age(one[1]))

    def weight(group: Located) -> int:
        """Sizes count the groups that the user asked for, and otherwise distinct questions."""
        return 1 if data.group else len({identity(problem.question) for _, problem in group})

    # A group moves as one, so that holding out cannot put a near-duplicate on either side.
    pool, groups = by_age(splits["train"]), defaultdict(list)
    for group, located in zip(_groups(pool, keys), pool, strict=True):
        groups[group].append(located)
    placed: dict[str, list[Located]] = defaultdict(list)
    new, in_prompt = [], set()
    for own in groups.values():
        if shown and any(keys(problem.question) in shown for _, problem in own):
            in_prompt.add(own[0][1].question)
        if home := ledger.split_of_group([problem for _, problem in own], keys):
            parts = defaultdict(list)
            for located in own[: data.per_group]:
                parts[ledger.split_of(located[1]) or home].append(located)
            for name, part in parts.items():
                placed[name].append(part)
        else:
            new.append(own[: data.per_group])
    new, has_grown = random.Random(seed).sample(new, len(new)), bool(placed)

    whole = sum(map(weight, itertools.chain(new, *placed.values())))
    sizes = {"test": data.test_size, "validation": data.validation_size}
    held_out = [name for name in sizes if name not in splits]
    for name in held_out:
        wanted = int(sizes[name]) if sizes[name] >= 1 else max(1, round(sizes[name] * whole))
        if (missing := wanted - sum(map(weight, placed[name]))) <= 0:
            continue
        free = [at for at, own in enumerate(new) if own[0][1].question not in in_prompt]
        reached = [*itertools.accumulate(weight(new[at]) for at in free)]
        count = bisect.bisect_left(reached, missing) + 1
        if not has_grown and (count >= len(new) or count > len(free)):
            alike = len(pool) - len(groups)
            together = f" ({alike} more are copies or twins of those; see data.group)"
            raise InputError(
                f"data.{name}_size: holding out {wanted} of {sum(map(weight, new))} problems "
                "leaves none to train on" + together * bool(alike)
            )
        placed[name] += [new[at] for at in free[:count]]
        taken = {*free[:count]}
        new = [own for at, own in enumerate(new) if at not in taken]
    placed["train"] += new
    if "validation" in splits and (alike := sum(map(len, placed["validation"]))):
        notice(
            f"{alike} training problems are left out, as they are like feedback that is held out"
        )

    divided = {name: by_age([*itertools.chain(*placed[name])]) for name in [*held_out, "train"]}
    for name, own in divided.items():
        if not own:
            raise InputError(
                f"no {name} problem is left, as each problem keeps the split that it has had; add "
                "problems, or change data.seed to draw new splits"
            )
        ledger.record(name, (problem for _, problem in own))
    return divided


def make_practice(task: Task, splits: Mapping[str, Located], count: int, seed: int) -> Located:
    held_out = {p.question for name in splits.keys() - {"train"} for _, p in splits[name]}
    examples = itertools.islice(task.practice(held_out, random.Random(seed)), count)
    return [("generated", example) for example in examples]


def _groups(located: Located, keys: Keys) -> list[int]:
    return groups_of([p.question for _, p in located], [p.group for _, p in located], keys)


def _gradable(located: Located, task: Task, clean: bool) -> Located:
    faults = task.grader.faults([problem for _, problem in located])
    if not clean:
        refuse_faults(located, faults)
    if dropped := [fault for fault in faults if fault]:
        notice(f"data.clean dropped {len(dropped)} problems, as where {dropped[0]}")
    return [one for one, fault in zip(located, faults, strict=True) if not fault]


def _cleaned(train: Located, needs_gold: bool) -> Located:
    kept: dict[str, tuple[str, Problem]] = {}
    for place, problem in train:
        if problem.gold is not None or not needs_gold:
            kept.setdefault(identity(problem.question), (place, problem))
    notice(f"data.clean dropped {len(train) - len(kept)} repeated or answerless training problems")
    return [*kept.values()]


def _crossings(splits: Mapping[str, Located], keys: Keys) -> Iterator[tuple[Placed, Placed]]:
    """Each problem that models learn from or are tuned on, with one like it that judges them."""
    order = sorted(splits, key=lambda name: (name == "train", name == "validation"))
    every = [Placed(name, *located) for name in order for located in splits[name]]
    groups = _groups([(one.place, one.problem) for one in every], keys)
    for one, group in zip(every, groups, strict=True):
        if one.split in ("train", "validation") and every[group].split != one.split:
            yield one, every[group]


def _drop_variants(splits: dict[str, Located], keys: Keys) -> None:
    dropped = {(one.split, one.problem.question) for one, _ in _crossings(splits, keys)}
    for name, own in splits.items():
        splits[name] = [(place, p) for place, p in own if (name, p.question) not in dropped]
    if dropped:
        notice(f"data.clean dropped {len(dropped)} problems that are like held-out ones")


def _check_apart(splits: Mapping[str, Located], keys: Keys, shown: set[str]) -> None:
    for name in sorted(splits.keys() - {"train"}):
        for place, problem in splits[name] if shown else ():
            if keys(problem.question) in shown:
                raise InputError(
                    f"{place}: this {name} problem is among the prompt's worked examples, or is a "
                    "variant of one; remove it there, or from task.examples"
                )
    for one, other in _crossings(splits, keys):
        if identity(one.problem.question) != identity(
            other.problem.question
        ):  # the checks list those
            raise InputError(
                f"{one.place} ({one.split}) is a variant of {other.place} ({other.split}), so a "
                "model could learn the one from the other. `data.clean: true` drops such rows; if "
                "they are different problems, set `data.group: question`"
            )


def _with_demonstrations(task: Task, problem: Problem) -> Problem:
    """A worked solution has to state its answer, or SFT would teach the policy not to."""
    ending = f"{task.format.separator}The answer is {problem.gold}."
    own = task.demonstrations(problem)

    def states(solution: str) -> bool:
        is_whole = task.grader.reads_rows and task.answer_of(solution) == problem.gold
        return is_whole or bool(task.grader.stated(solution))

    lacks = [problem.gold and task.checkable and not states(one) for one in own]
    solutions = (one + ending if lacking else one for one, lacking in zip(own, lacks, strict=True))
    return replace(problem, solutions=tuple(solutions))
