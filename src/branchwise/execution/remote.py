"""Stages on other machines. Everything between clones goes through the DVC remote.

A worker pushes its outputs and DVC's run cache. The coordinator then reproduces the stage too, and
DVC restores it from that cache, having seen that the inputs, settings and code were the same.
"""

import json
import os
import shlex
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path, PurePosixPath

from ruamel.yaml import YAML

from branchwise.errors import InputError
from branchwise.execution.leases import workspace_lock
from branchwise.execution.machine import Log, Machine, check
from branchwise.files import fingerprint, write_bytes, write_json
from branchwise.journal import SHARD_MARK
from branchwise.runtime.shards import SHARD_VARIABLE
from branchwise.workspace import layout
from branchwise.workspace.dvc_graph import Stage
from branchwise.workspace.dvc_internals import between_dvc_writes, default_remote, read_stages
from branchwise.workspace.inputs import write_inputs
from branchwise.workspace.params import Params

RAW_POINTER = layout.RAW.with_suffix(".dvc")
BEATS = 6  # signs of life within `lost_after`


class Exchange:
    """A folder on the remote, for one stage of one run."""

    def __init__(self, root: Path, name: str) -> None:
        if not (remote := default_remote(root)):
            raise InputError("flows.distributed needs a remote: `dvc remote add -d`")
        self.root, self.name, (self._fs, home) = root, name, remote
        self._folder = f"{home}/exchange/{name}"

    def put(self, name: str, content: bytes) -> None:
        path = f"{self._folder}/{name}"
        if "file" in self._fs.protocol or "local" in self._fs.protocol:
            write_bytes(Path(path), content)  # an object store's writes are whole by themselves
        else:
            self._fs.pipe_file(path, content)

    def get(self, name: str) -> bytes | None:
        self._fs.invalidate_cache()
        with suppress(FileNotFoundError):
            return bytes(self._fs.cat_file(f"{self._folder}/{name}"))
        return None

    def journals(self) -> list[str]:
        self._fs.invalidate_cache()
        files = self._fs.find(f"{self._folder}/{layout.PROGRESS}")
        names = (file.partition(f"/exchange/{self.name}/")[2] for file in files)
        return [n for n in names if SHARD_MARK in n and ".." not in PurePosixPath(n).parts]

    def clear(self) -> None:
        with suppress(FileNotFoundError):
            self._fs.rm(self._folder, recursive=True)


def runs_anywhere(stage: Stage, params: Params) -> bool:
    """Raw files are read where they are kept, and the report is wanted here."""
    raw = any(Path(dep).is_relative_to(layout.RAW) for dep in stage.deps)
    imports = {f"step-labels@{name}" for name, entry in params.step_labels.items() if entry.file}
    return not (raw or stage.name in imports or stage.meta.get("local"))


def offer(machine: Machine, stage: Stage, exchange: Exchange, log: Log) -> None:
    """The coordinator's side: all that a worker needs to run the stage."""
    if sources := _sources(stage):
        machine.dvc(log, "push", "--with-deps", *sources)
    exchange.put(str(layout.PARAMS), (machine.root / layout.PARAMS).read_bytes())
    if (pointer := machine.root / RAW_POINTER).exists():
        exchange.put(str(RAW_POINTER), pointer.read_bytes())
    lock = machine.root / layout.LOCK
    with between_dvc_writes(machine.root):
        content = lock.read_bytes() if lock.exists() else b"schema: '2.0'\n"
    exchange.put(str(layout.LOCK), content)


def receive(machine: Machine, stage: Stage, log: Log) -> None:
    if machine.reproduce(stage, log, "--pull"):
        log(f"warning: the worker's code or inputs differ, so {stage.name} ran here again")


def work(root: Path, name: str, exchange: Exchange, shard: str | None, job: str, log: Log) -> None:
    """The worker's side: one shard of a stage, or else the stage, after its shards."""
    params, lock = exchange.get(str(layout.PARAMS)), exchange.get(str(layout.LOCK))
    if not (params and lock):
        raise InputError(f"{exchange.name} is not on this clone's remote; is it the same one?")
    settings = Params.parse(YAML(typ="safe").load(params)).flows
    beat = settings.lost_after / BEATS
    with ExitStack() as held:
        with _reporting(exchange, job, None, beat):  # the clone's other pool may be at work
            held.enter_context(workspace_lock(root))
        files = {layout.PARAMS: params, layout.LOCK: lock}
        if pointer := exchange.get(str(RAW_POINTER)):
            files[RAW_POINTER] = pointer
        held.enter_context(_borrowed(root, files))
        for stale in _shard_files(root):
            stale.unlink()
        held.enter_context(_reporting(exchange, job, shard, beat))
        machine, stage = Machine(root, settings), read_stages(root)[name]
        if sources := _sources(stage):
            machine.dvc(log, "pull", "--with-deps", *sources)
        # With other code than the coordinator's, this worker's outputs will not be accepted.
        write_inputs([stage], Params.load(root / layout.PARAMS), root)
        for journal in exchange.journals():
            if _belongs(journal, shard):
                write_bytes(root / journal, exchange.get(journal) or b"")
        if shard:
            command = shlex.split(stage.command)
            check(machine.run(command, log, machine.gpus(stage), {SHARD_VARIABLE: shard}), name)
        else:
            machine.reproduce(stage, log)
            machine.dvc(log, "push", "--run-cache", name)


@contextmanager
def _borrowed(root: Path, files: dict[Path, bytes]) -> Iterator[None]:
    """Around work with the coordinator's files in place of the clone's, unless those have edits."""
    record = root / layout.PROGRESS / "worker.json"  # the hashes of the files as a worker left them
    left = json.loads(record.read_bytes()) if record.is_file() else None
    for name in (name for name in files if (root / name).exists()):
        # A worker that was killed could not note what DVC had made of the lock.
        is_ours = left is not None and left.get(str(name)) in (None, fingerprint(root / name))
        status = ["git", "status", "--porcelain", "--", str(name)]
        edited = subprocess.run(status, cwd=root, capture_output=True, check=True).stdout
        if edited and not is_ours and (root / name).read_bytes() != files[name]:
            raise InputError(
                f"the worker's {name} has changes that are not committed, and would be "
                "overwritten; commit or discard them, or give the worker a clone of its own"
            )
    for name, content in files.items():
        write_bytes(root / name, content)
    ours = {str(name): fingerprint(root / name) for name in files.keys() - {layout.LOCK}}
    write_json(record, ours)
    try:
        yield
    finally:
        write_json(record, ours | {str(layout.LOCK): fingerprint(root / layout.LOCK)})


def _sources(stage: Stage) -> list[str]:
    """The stages that it needs, as DVC's targets."""
    return [parent for parent in stage.parents if parent != layout.INPUTS.name]


def _shard_files(root: Path) -> list[Path]:
    return [*(root / layout.PROGRESS).rglob(f"[!.]*{SHARD_MARK}*")]


def _belongs(journal: str, shard: str | None) -> bool:
    number, total = map(int, (shard or "0/1").split("/"))
    found = journal.rpartition(SHARD_MARK)[2]
    return found.isdigit() and int(found) % total == number


@contextmanager
def _reporting(exchange: Exchange, job: str, shard: str | None, seconds: float) -> Iterator[None]:
    """Signs of life, and a shard's progress, so that another worker can go on from there."""
    sent: dict[Path, int] = {}
    done = threading.Event()

    def report() -> None:
        exchange.put(f"alive-{job}", f"{os.getpid()} {time.time()}".encode())
        for file in _shard_files(exchange.root) if shard else ():
            if sent.get(file) != (size := file.stat().st_size):
                exchange.put(file.relative_to(exchange.root).as_posix(), file.read_bytes())
                sent[file] = size

    def repeat() -> None:
        while not done.wait(seconds):
            with suppress(OSError):  # the next one may get through
                report()

    report()
    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    report()
