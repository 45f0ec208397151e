"""What every stage script needs: its settings, a place for progress, and plain errors."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import branchwise
from branchwise.errors import InputError
from branchwise.files import Row, fingerprint, read_versioned, remove, write_json
from branchwise.pipeline import layout
from branchwise.pipeline.params import Params
from branchwise.process import tune_process
from branchwise.progress import notice
from branchwise.tasks.splits import identity
from branchwise.tasks.store import load_problems

TASK_VERSION = 1

tune_process()


@contextmanager
def stage() -> Iterator[Params]:
    try:
        yield Params.load()
    except InputError as error:
        notice(f"error: {error}")
        sys.exit(2)


def entry_name() -> str:
    """Which entry of its `foreach` this stage is."""
    return sys.argv[1]


@contextmanager
def resumable(name: str, *inputs: Any) -> Iterator[Path]:
    """A folder that outlives a failed attempt with the same inputs, settings and code.

    It lies outside the stage's outputs, which DVC deletes before each attempt.
    """
    home = layout.PROGRESS / name
    scratch = home / fingerprint(Path(branchwise.__file__).parent, *inputs)
    for stale in {*home.glob("*")} - {scratch}:
        remove(stale)
    scratch.mkdir(parents=True, exist_ok=True)
    yield scratch
    remove(home)


def save_task(description: Row, word_pattern: str | None) -> None:
    stored = {"format_version": TASK_VERSION, "task": description, "word_pattern": word_pattern}
    write_json(layout.TASK, stored)


def stored_task() -> Row:
    return read_versioned(layout.TASK, TASK_VERSION)


def held_out_questions() -> set[str]:
    paths = {*layout.PROBLEMS.glob("*.jsonl")} - {layout.TRAIN}
    return {identity(problem.question) for path in paths for problem in load_problems(path)}


def save_curve(name: str, curve: list[dict[str, float]]) -> None:
    """A stage that trained nothing leaves one point, as DVC cannot plot an empty file."""
    write_json(layout.CURVES / f"{name}.json", curve or [{"step": 0, "loss": None}])
