"""Stages and commands on this machine, each on devices of its own."""

import json
import os
import re
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from branchwise.errors import InputError
from branchwise.operations.leases import POLL_SECONDS, Cancelled, devices_of, lease
from branchwise.pipeline.graph import Stage
from branchwise.pipeline.operating import FlowSettings

Log = Callable[[str], None]
# Without that flag, stages that end together lose each other's entries in dvc.lock.
DVC = (sys.executable, "-m", "dvc", "--wait-for-lock")
LINES_KEPT = 200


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

    def stale(self) -> set[str]:
        """The stages that are out of date by themselves, whatever their parents may yet do."""
        done = subprocess.run(
            [*DVC, "status", "--json"], cwd=self.root, capture_output=True, text=True, check=False
        )
        if done.returncode:
            raise InputError(f"dvc status failed: {done.stderr.strip()}")
        return set(json.loads(done.stdout))

    def reproduce(self, stage: Stage, log: Log, *options: str) -> str:
        """The end of what DVC said."""
        command = [*DVC, "repro", "--single-item", *options, stage.name]
        return check(self.run(command, log, self.gpus(stage)), stage.name)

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
        path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
        with subprocess.Popen(
            [sys.executable, "-m", "branchwise.operations.supervisor", *command],
            cwd=self.root,
            env={**os.environ, "PATH": path, "PYTHONUNBUFFERED": "1", **variables},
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


def check(ended: Ended, what: str) -> str:
    if not ended.status:
        return ended.output
    told = re.findall(r"^(?:error|ERROR): (.*)", ended.output, re.MULTILINE)
    message = f"{what} failed: {told[0] if told else f'exit status {ended.status}'}"
    users_mistake = ended.status == 2 or re.search(r"exited with 2$", ended.output, re.MULTILINE)
    raise InputError(message) if users_mistake else StageError(message)
