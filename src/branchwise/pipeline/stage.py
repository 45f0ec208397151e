"""What every stage script needs: its settings, a place for progress, and plain errors."""

import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

import branchwise
from branchwise.errors import InputError
from branchwise.files import Row, fingerprint, read_versioned, remove, write_json
from branchwise.pipeline import layout
from branchwise.pipeline.lineage import record_lineage
from branchwise.pipeline.params import Params
from branchwise.process import tune_process
from branchwise.progress import notice
from branchwise.shards import ShardDone, current_shard, split, training_rank
from branchwise.tasks.splits import identity
from branchwise.tasks.store import load_problems
from branchwise.tasks.task import Task
from branchwise.training.processes import distribute, wait_for_all

TASK_VERSION = 1
MAKE_FOLDERS = ("search", "baseline")  # scripts that, like those that train, leave a lineage

_started = time.perf_counter()

tune_process()


@contextmanager
def stage(sharded: bool = False, trains: bool = False) -> Iterator[Params]:
    """Several processes can share a stage that `trains`, or keeps all its work in journals."""
    try:
        params = Params.load()
        if sharded:
            split(params.compute.processes)
        if trains:
            distribute(params.compute.trainers, params.compute.fsdp)
        yield params
        name = os.environ.get("DVC_STAGE")
        if name and (trains or Path(sys.argv[0]).stem in MAKE_FOLDERS) and not training_rank():
            record_lineage(name)
    except ShardDone:
        sys.exit(0)
    except (InputError, OSError, SafetensorError) as error:  # the last wraps a full disk too
        notice(f"error: {error}")
        sys.exit(2 if isinstance(error, InputError) else 1)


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
    if leads := not (training_rank() or current_shard()):
        for stale in {*home.glob("*")} - {scratch}:
            remove(stale)
    scratch.mkdir(parents=True, exist_ok=True)
    yield scratch
    wait_for_all()
    if leads:
        remove(home)


def save_task(description: Row, task: Task) -> None:
    traits = {"word_pattern": task.word_pattern, "checkable": task.checkable}
    write_json(layout.TASK, {"format_version": TASK_VERSION, "task": description} | traits)


def stored_task() -> Row:
    return read_versioned(layout.TASK, TASK_VERSION)


def held_out_questions() -> set[str]:
    paths = {*layout.PROBLEMS.glob("*.jsonl")} - {layout.TRAIN}
    return {identity(problem.question) for path in paths for problem in load_problems(path)}


def save_curve(name: str, curve: list[dict[str, float]]) -> None:
    """A stage that trained nothing leaves one point, as DVC cannot plot an empty file."""
    write_json(layout.CURVES / f"{name}.json", curve or [{"step": 0, "loss": None}])


def save_work(path: Path, figures: Row) -> None:
    """What a stage of a round or a baseline did, with the seconds that this attempt took."""
    write_json(path, {"format_version": 1, "seconds": time.perf_counter() - _started} | figures)
