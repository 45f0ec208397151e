"""A verifier or a policy from samples, with the trainers that the stages use."""

import os
import random
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.api.probing import LOADING_KEYS, policy_states, probe_card
from branchwise.data.imported import rollout_of
from branchwise.errors import InputError
from branchwise.files import Row, atomic, read_versioned, write_json
from branchwise.models.cards import CARD, PolicyCard, policy_identity
from branchwise.models.loading import load_tokenizer
from branchwise.solver.given import Policy, Snapshot, TaskLike, policy_name, task_settings
from branchwise.solver.results import Result
from branchwise.tasks.cells import Columns
from branchwise.tasks.format import Codec
from branchwise.tasks.patterns import groups_of
from branchwise.tasks.problem import Problem
from branchwise.tasks.records import record_of
from branchwise.tasks.registry import describe, load_task
from branchwise.tasks.samples import attempts_in, labelled, read_attempts
from branchwise.tasks.task import Task
from branchwise.training.probe import fit_probe
from branchwise.training.settings import SftSettings, VerifierSettings
from branchwise.training.sft import fine_tune
from branchwise.training.verifier import fit, new_verifier

Folder = str | os.PathLike[str]
Samples = Folder | Iterable[Result | Mapping[str, Any]]  # a file, results, or rows
ORIGIN = "origin.json"  # what made a folder, and so may make it again
VOTERS = 8  # in the search that a probe records


class _Dataset(NamedTuple):
    task: Task
    description: Row  # of the task, for the model's card
    rewards: dict[str, dict[str, float]]  # by question, of each distinct solution


def train_verifier(
    policy: Policy,
    samples: Samples,
    folder: Folder,
    *,
    task: TaskLike = None,
    validation: float = 0.15,
    seed: int = 0,
    **settings: Any,
) -> Path:
    """`settings` are those of an entry of `verifiers`, and a probe is the default.

    The share `validation` of the questions is kept for choosing and calibrating.
    """
    loading = {key: settings.pop(key) for key in settings.keys() & LOADING_KEYS}
    chosen = VerifierSettings.parse({"backbone": "policy"} | settings)
    if chosen.unread or chosen.step_labels or (loading and not chosen.is_probe):
        key = min([*chosen.unread, *loading] or ["step_labels"])
        raise InputError(f"{key} has no meaning here, with backbone={chosen.backbone!r}")
    with _new_model(folder, policy, "verifier", bool(chosen.lora)) as (start, draft, scratch):
        dataset = _dataset(start, samples, task)
        if chosen.is_probe:
            states = policy_states(start, loading, task=dataset.task)
            rows, held_out = _rollouts(dataset, states.codec, validation, seed)
            card = probe_card(start, states, dataset.description, chosen, {"n": VOTERS})
            fit_probe(states, card, rows, held_out, chosen, seed)[0].save(draft)
        else:
            codec = Codec(dataset.task.format, load_tokenizer(start))
            rows, held_out = _rollouts(dataset, codec, validation, seed)
            verifier = new_verifier(start, start, codec, dataset.description, chosen, seed)
            fit(verifier, rows, codec, chosen, seed, scratch, held_out)
            verifier.save(draft)
    return Path(folder)


def train_policy(
    policy: Policy,
    samples: Samples,
    folder: Folder,
    *,
    task: TaskLike = None,
    seed: int = 0,
    **settings: Any,
) -> Path:
    """The policy, fine-tuned on the right solutions. `settings` are those of `sft`."""
    chosen = SftSettings.parse(settings)
    with _new_model(folder, policy, "policy", bool(chosen.lora)) as (start, draft, scratch):
        dataset = _dataset(start, samples, task)
        problems = [
            Problem(question, solutions=tuple(one for one in own if own[one] == 1))
            for question, own in dataset.rewards.items()
        ]
        if not any(problem.solutions for problem in problems):
            raise InputError("none of the samples is right, so there is nothing to imitate")
        if not (chosen.epochs or chosen.steps):
            raise InputError("set epochs or steps above 0")
        fine_tune(start, problems, [], dataset.description, chosen, seed, draft, None, scratch)
    return Path(folder)


@contextmanager
def _new_model(
    folder: Folder, policy: Policy, kind: str, adapts: bool
) -> Iterator[tuple[Path, Path, Path]]:
    """The policy, a draft and a scratch folder. Only what the same call made before is replaced."""
    path, name = Path(folder), policy_name(policy)
    if adapts and isinstance(name, Snapshot):
        raise InputError("an adapter names its base, so with lora the policy is a folder or Hub id")
    if path.resolve() == Path(name).resolve():
        raise InputError(f"{path} is the policy itself; choose another folder")
    origin = {"format_version": 1, "kind": kind, "policy": policy_identity(name)}
    if path.is_file() or any(path.glob("*")):
        made = read_versioned(path / ORIGIN, 1) if (path / ORIGIN).is_file() else {}
        if made != origin | {"files": _files(path)}:
            held = "another model, or files of yours" if (path / CARD).is_file() else "other files"
            raise InputError(f"{path} holds {held}; choose another folder, or delete it")
    with atomic(path) as draft, tempfile.TemporaryDirectory() as scratch:
        yield Path(name), draft, Path(scratch)
        write_json(draft / ORIGIN, origin | {"files": _files(draft)})


def _files(folder: Path) -> list[str]:
    return sorted({one.relative_to(folder).as_posix() for one in folder.rglob("*")} - {ORIGIN})


def _dataset(policy: Path, samples: Samples, task: TaskLike) -> _Dataset:
    settings = task_settings(task, [PolicyCard.find(policy)])
    loaded = load_task(settings)
    if isinstance(samples, str | os.PathLike):
        attempts = read_attempts(Path(samples), loaded, Columns())
    else:
        rows = (one.row() if isinstance(one, Result) else one for one in samples)
        records = (record_of(f"the samples, row {n}", row) for n, row in enumerate(rows, 1))
        attempts = attempts_in(records, "the samples", loaded, Columns())
    rewards: dict[str, dict[str, float]] = {}
    for problem, solution, reward in labelled([*attempts], loaded):
        rewards.setdefault(problem.question, {})[solution] = reward
    return _Dataset(loaded, describe(settings), rewards)


def _rollouts(
    dataset: _Dataset, codec: Codec, share: float, seed: int
) -> tuple[list[Row], list[Row]]:
    """Those for training, and those for validation."""
    questions = [*dataset.rewards]
    group_of = dict(zip(questions, groups_of(questions), strict=True))
    if len({*group_of.values()}) == 1:  # the one pattern is the task's wording
        group_of = {question: number for number, question in enumerate(questions)}
    groups = sorted({*group_of.values()})
    if not 0 < (count := max(round(share * len(groups)), share > 0)) < len(groups):
        raise InputError(f"validation={share} cannot split {len(groups)} answered questions")
    held_out = {*random.Random(seed).sample(groups, count)}
    rows: dict[str, list[Row]] = {"train": [], "validation": []}
    for question, own in dataset.rewards.items():
        split = "validation" if group_of[question] in held_out else "train"
        for solution, reward in own.items():
            row = rollout_of(Problem(question), solution, split, codec)
            rows[split].append(row | {"label": reward})
    if len({row["label"] for row in rows["train"]}) < 2:
        raise InputError("the samples are all right or all wrong, so there is nothing to learn")
    return rows["train"], rows["validation"]
