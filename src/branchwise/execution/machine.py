"""Stages and commands on this machine, each on devices of its own."""

import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from branchwise.errors import BAD_INPUT, InputError
from branchwise.execution.leases import POLL_SECONDS, Cancelled, devices_of, lease
from branchwise.workspace import layout
from branchwise.workspace.dvc_graph import DVC, Stage, stage_environment, stale_stages
from branchwise.workspace.settings import FlowSettings

Log = Callable[[str], None]
# DVC runs a stage's command in $SHELL, and keeps its exit status to itself.
NOTING_SHELL = """#!/bin/sh
SHELL=$USERS_SHELL
"$SHELL" "$@"
status=$?
echo $status > "$0.status"
exit $status
"""
DVC_ADVICE = re.compile(
    r"(Updating|Generating) lock file|To (track the changes|enable auto staging)|Use `dvc push`"
    r"|\s+(git add|dvc config core.autostage) |WARNING: '.*' is empty"
)
LINES_KEPT = 200
BRANCHWISE = [sys.executable, "-m", "branchwise"]


class StageError(RuntimeError):
    """A failure that may pass, unlike an InputError."""


class Ended(NamedTuple):
    status: int
    output: str  # its last lines


class Machine:
    def __init__(self, root: Path, settings: FlowSettings) -> None:
        self.root, self.settings = root, settings
        self.cancelled = threading.Event()  # set it to end all that runs or waits

    def gpus(self, stage: Stage) -> int:
        names = (stage.name, stage.name.partition("@")[0])
        own = (self.settings.gpus[name] for name in names if name in self.settings.gpus)
        return int(next(own, stage.meta.get("gpus", 0)))

    def is_stale(self, stage: Stage) -> bool:
        return bool(stale_stages(self.root, stage.name))

    def reproduce(self, stage: Stage, log: Log, *options: str) -> bool:
        """Whether its command ran, as DVC may have its outputs already."""
        command = [*DVC, "repro", "--single-item", *options, stage.name]
        (home := self.root / layout.PROGRESS).mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home.resolve()) as folder:
            shell, noted = Path(folder, "shell"), Path(folder, "shell.status")
            shell.write_text(NOTING_SHELL)
            shell.chmod(0o700)
            variables = {"SHELL": str(shell), "USERS_SHELL": os.environ.get("SHELL") or "/bin/sh"}
            ended = self.run(command, log, self.gpus(stage), variables)
            status = int(noted.read_text()) if noted.exists() else None
        check(ended._replace(status=status or min(ended.status, 1)), stage.name)
        return status is not None

    def dvc(self, log: Log, *arguments: str) -> str:
        return check(self._supervise([*DVC, *arguments], log, {}, []), f"dvc {arguments[0]}")

    def run(
        self, command: Sequence[str], log: Log, gpus: int, variables: Mapping[str, str] = {}
    ) -> Ended:
        with lease(self.settings, gpus, self.cancelled) as (devices, locks):
            if devices_of(self.settings):
                variables = {**variables, "CUDA_VISIBLE_DEVICES": ",".join(devices)}
                log(f"devices: {','.join(devices) or 'none'}")
            return self._supervise(command, log, variables, locks)

    def _supervise(
        self, command: Sequence[str], log: Log, variables: Mapping[str, str], locks: Sequence[int]
    ) -> Ended:
        with subprocess.Popen(
            [sys.executable, "-m", "branchwise.execution.supervisor", *command],
            cwd=self.root,
            env={**stage_environment(), **variables},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            pass_fds=locks,  # so a device is not free before the stage on it has ended
            start_new_session=True,
            encoding="utf-8",
            errors="replace",
        ) as process:
            threading.Thread(target=self._watch, args=[process], daemon=True).start()
            lines: deque[str] = deque(maxlen=LINES_KEPT)
            for line in filter(None, map(str.rstrip, process.stdout or ())):
                lines.append(line)
                if not DVC_ADVICE.match(line):
                    log(line)
            process.wait()
        if self.cancelled.is_set():
            raise Cancelled
        return Ended(process.returncode, "\n".join(lines))

    def _watch(self, process: "subprocess.Popen[str]") -> None:
        while process.poll() is None:
            if self.cancelled.wait(POLL_SECONDS) and process.stdin:
                process.stdin.close()
                process.wait()
        with suppress(ProcessLookupError):  # whatever a killed DVC or supervisor left behind
            os.killpg(process.pid, signal.SIGKILL)


def verdict_in(ended: Ended) -> str:
    """The Markdown that the gate has printed. It is empty if the gate came to no verdict."""
    lines = [line for line in ended.output.splitlines() if line.startswith(("|", "**"))]
    text = "\n".join(f"\n{line}\n" if line.startswith("**") else line for line in lines) + "\n"
    return text if "\n**" in text else ""


def check(ended: Ended, what: str) -> str:
    if not ended.status:
        return ended.output
    told = re.findall(r"^(?:error|ERROR): (.*)", ended.output, re.MULTILINE)
    message = f"{what} failed: {told[0] if told else f'exit status {ended.status}'}"
    raise InputError(message) if ended.status == BAD_INPUT else StageError(message)
