"""Programs under bubblewrap: no network, no files but Python's and the system's, none writable."""

import functools
import json
import os
import secrets
import shutil
import signal
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from pydantic import Field, PositiveInt

from branchwise.errors import InputError
from branchwise.progress import notice_once
from branchwise.settings import Settings
from branchwise.tasks.sandbox.syscalls import seccomp_filter

# A variable and not a setting, since settings travel with workspaces and downloaded verifiers.
OPT_OUT = "BRANCHWISE_SANDBOX"
WALL_SECONDS_A_CPU_SECOND = 4  # so that a busy machine fails no program
SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")


class ProgramLimits(Settings):
    seconds: PositiveInt = 10
    """The processor time of a program with all its tests."""
    memory_mb: int = Field(512, ge=64)
    """A program's memory."""
    output_kb: PositiveInt = 1024
    """What a program may print."""


class Program(NamedTuple):
    readings: tuple[str, ...]  # of its source; the first that compiles is run
    tests: str = ""
    examples: tuple[tuple[str, str], ...] = ()  # calls, each with the value that it should give


class Output(NamedTuple):
    digest: str | None  # None if the call failed
    as_expected: bool


def run_programs(programs: Sequence[Program], limits: ProgramLimits) -> list[list[Output] | None]:
    """Each one's outputs on its examples; None if it fails, or a test does, or it hits a limit."""
    if not (distinct := [*dict.fromkeys(programs)]):
        return []
    run = functools.partial(_run, limits=limits, bubblewrap=check_sandbox())
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as threads:
        outputs = dict(zip(distinct, (one for one, _ in threads.map(run, distinct)), strict=True))
    return [outputs[program] for program in programs]


def check_sandbox() -> str | None:
    """The bubblewrap that works here, or None if the user does without."""
    if os.environ.get(OPT_OUT) == "none":
        notice_once(f"warning: {OPT_OUT}=none, so the model's programs run with all your rights")
        return None
    bubblewrap = shutil.which("bwrap")
    if fault := _fault(bubblewrap) if bubblewrap else "it is not installed":
        raise InputError(
            f"a model's programs run only under bubblewrap, and {fault}. If this whole machine is "
            f"disposable, {OPT_OUT}=none runs them without it."
        )
    return bubblewrap


@functools.cache
def _fault(bubblewrap: str) -> str | None:
    outputs, printed = _run(Program(("import math",)), ProgramLimits(), bubblewrap)
    return f"it does not work here ({printed.strip()})" if outputs is None else None


def _run(
    program: Program, limits: ProgramLimits, bubblewrap: str | None
) -> tuple[list[Output] | None, str]:
    """Its outputs, and the start of what it printed."""
    token = secrets.token_hex()
    job = program._asdict() | {"limits": limits.model_dump(), "token": token}
    python = Path(sys.executable).resolve()
    command = [str(python), "-S", "-c", Path(__file__).with_name("inside.py").read_text()]
    # Files and not pipes, because the limit on output is one on the size of files.
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile() as report,
        tempfile.TemporaryFile() as printed,
        tempfile.TemporaryFile() as seccomp,
    ):
        if bubblewrap:
            seccomp.write(seccomp_filter())
            seccomp.seek(0)
            command = [bubblewrap, *_walls(python), "--seccomp", str(seccomp.fileno()), *command]
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=report,
            stderr=printed,
            cwd=folder,
            env={"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"},
            pass_fds=[seccomp.fileno()],
            start_new_session=True,
        ) as process:
            with suppress(subprocess.TimeoutExpired):
                seconds = WALL_SECONDS_A_CPU_SECOND * limits.seconds
                process.communicate(json.dumps(job).encode(), seconds)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
        report.seek(0)
        printed.seek(0)
        _, ended, outputs = report.read().partition(token.encode())
        start = printed.read(200).decode(errors="replace")
    with suppress(ValueError, TypeError):
        return [Output(*one) for one in json.loads(outputs)] if ended else None, start
    return None, start


def _walls(python: Path) -> list[str]:
    visible = [*SYSTEM, str(Path(sys.base_prefix, "lib").resolve()), str(python)]
    return [
        *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *(part for path in visible for part in ("--ro-bind-try", path, path)),
        *("--proc", "/proc", "--dev", "/dev", "--chdir", "/"),
        *(part for path in ("/proc", "/dev", "/") for part in ("--remount-ro", path)),
    ]
