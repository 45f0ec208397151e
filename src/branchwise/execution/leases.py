"""Devices, CPU slots and workspaces, each held through a file lock.

A lock is the kernel's: it holds across flow runs, and is free again when its holder is killed.
"""

import fcntl
import os
import tempfile
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO
from urllib.parse import quote

from branchwise.errors import InputError
from branchwise.runtime.process import visible_devices
from branchwise.workspace import layout
from branchwise.workspace.settings import FlowSettings

FOLDER_VARIABLE = "BRANCHWISE_LEASES"
POLL_SECONDS = 0.1


class Cancelled(Exception):
    """The run that this work belongs to is ending."""


def devices_of(settings: FlowSettings) -> list[str]:
    if settings.devices is not None:
        return [*dict.fromkeys(map(str, settings.devices))]
    return visible_devices()


@contextmanager
def lease(
    settings: FlowSettings, gpus: int, cancelled: threading.Event
) -> Iterator[tuple[list[str], list[int]]]:
    """The devices granted, and the locks' descriptors. Without a GPU, it takes a CPU slot."""
    default = Path(tempfile.gettempdir(), f"branchwise-leases-{os.getuid()}")
    folder = Path(os.environ.get(FOLDER_VARIABLE) or default)
    devices = devices_of(settings) if gpus else []
    if 0 < len(devices) < gpus:
        raise InputError(f"a stage needs {gpus} GPUs, and this machine has {len(devices)}")
    files = {folder / f"gpu-{quote(name, safe='')}": name for name in devices}
    slots = [folder / f"cpu-{number}" for number in range(settings.cpu_slots)]
    with ExitStack() as held:
        # One at a time, so that a stage that needs several devices is not passed over for ever.
        with _hold([folder / f"queue-{bool(devices)}"], 1, cancelled):
            locks = held.enter_context(_hold([*files] or slots, gpus if files else 1, cancelled))
        yield [files[path] for path in locks if files], [file.fileno() for file in locks.values()]


@contextmanager
def workspace_lock(root: Path) -> Iterator[None]:
    with _hold([root / layout.PROGRESS / "workspace.lock"], 1, threading.Event()):
        yield


@contextmanager
def _hold(
    paths: Sequence[Path], count: int, cancelled: threading.Event
) -> Iterator[dict[Path, IO[str]]]:
    """Any `count` of the files, locked."""
    paths[0].parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as opened:
        foreign = {path for path in paths if path.exists() and not os.access(path, os.W_OK)}
        files = {p: opened.enter_context(p.open("r" if p in foreign else "a")) for p in paths}
        locked: dict[Path, IO[str]] = {}
        while True:
            for path, file in files.items():
                with suppress(BlockingIOError):
                    if len(locked) < count:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        locked[path] = file
            if len(locked) == count:
                break
            if cancelled.wait(POLL_SECONDS):
                raise Cancelled
        yield locked
