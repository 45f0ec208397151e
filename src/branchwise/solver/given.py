"""Models and tasks as a Python caller gives them, turned into what the rest works with."""

import copy
import os
import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from branchwise.errors import InputError
from branchwise.models.cards import PolicyCard, VerifierCard
from branchwise.plugins import is_foreign, name_of
from branchwise.progress import notice
from branchwise.tasks.registry import NO_GRADER, TaskSettings, load_task
from branchwise.tasks.task import Task

Policy = str | os.PathLike[str] | tuple[Any, Any]  # or a model and its tokenizer
TaskLike = str | Task | Mapping[str, Any] | None
_OWN_CODE = ("name", "options", "grader")  # of a task's settings; the rest is its step format
FORMAT_KEYS = ("thinking", "separator", "least_step")  # may be given among a search's settings


class Snapshot(str):
    """The name of a temporary folder, which lasts as long as this name does."""


def policy_name(policy: Policy) -> str:
    """A model in memory is saved as it is now, so that the engine and training leave it alone."""
    if isinstance(policy, str | os.PathLike):
        return os.fspath(policy)
    parts = policy if isinstance(policy, tuple | list) else ()
    if len(parts) != 2 or not all(hasattr(part, "save_pretrained") for part in parts):
        raise InputError("a policy is a folder, a Hub id, or a pair of a model and its tokenizer")
    from branchwise.models.identity import weights_signature

    name = Snapshot(folder := Path(tempfile.mkdtemp(prefix="branchwise-")))
    weakref.finalize(name, shutil.rmtree, folder, ignore_errors=True)
    for part in policy:
        part.save_pretrained(folder)
    PolicyCard(task={}, identity=str(weights_signature(folder))).save(folder)
    return name


def resolve_task(
    task: TaskLike,
    cards: Sequence[PolicyCard | VerifierCard | None],
    changes: Mapping[str, Any] | None = None,
) -> Task:
    """`changes` are to its step format."""
    changes = dict(changes or {})
    if not isinstance(task, Task):
        asked = {"name": task} if isinstance(task, str) else dict(task or {})
        return load_task(task_settings(asked | changes, cards))
    if changes.get("thinking") == task.format.thinking:
        del changes["thinking"]
    if changes:
        task = copy.copy(task)
        task.format = TaskSettings.parse(changes).format(task.format)
    return task


def task_settings(
    task: TaskLike, cards: Sequence[PolicyCard | VerifierCard | None]
) -> TaskSettings:
    """The task asked for, posed as the models were trained unless the caller says otherwise."""
    if isinstance(task, Task):
        return TaskSettings.parse({"name": name_of(task)} | task.format.model_dump())
    asked = {"name": task} if isinstance(task, str) else dict(task or {})
    asked = {key: name_of(value) if callable(value) else value for key, value in asked.items()}
    trained = next((card.task for card in cards if card and card.task), {})
    if asked.get("name", trained.get("name")) != trained.get("name"):
        trained = {key: value for key, value in trained.items() if key not in _OWN_CODE}
    if "examples" in asked or (asked.get("thinking") and not trained.get("thinking")):
        trained = {key: value for key, value in trained.items() if key != "shots"}
    # A model that was trained with a plug-in still knows how its problems are posed.
    for key, dropped in (("name", _OWN_CODE[:2]), ("grader", _OWN_CODE[2:])):
        if key not in asked and is_foreign(plugin := str(trained.get(key) or "")):
            trained = {key: value for key, value in trained.items() if key not in dropped}
            if not (trained.get("grader") or "grader" in asked):
                if plugin != NO_GRADER:
                    notice(
                        f"the model names {plugin}, which is not loaded unless you set task.{key}"
                    )
                asked["grader"] = NO_GRADER
    return TaskSettings.parse(trained | asked, where="task")
