"""Programs under bubblewrap: no network, no files but Python's and the system's, none writable."""

import atexit
import functools
import importlib.machinery
import json
import os
import secrets
import shutil
import signal
import site
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import psutil
from pydantic import Field, PositiveInt

from branchwise.errors import InputError
from branchwise.progress import notice_once
from branchwise.runtime.workers import usable_cores
from branchwise.settings import Settings
from branchwise.tasks.sandbox.hosts import remedy
from branchwise.tasks.sandbox.syscalls import seccomp_filter
from branchwise.tasks.ungraded import Ungraded

# A variable and not a setting, since settings travel with workspaces and downloaded verifiers.
OPT_OUT = "BRANCHWISE_SANDBOX"
WALL_SECONDS_A_CPU_SECOND = 4  # so that a busy machine fails no program
SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")
# A program cannot start a thread, so numerical libraries must not try.
ENVIRONMENT = {"PYTHONHASHSEED": "0", "PYTHONUTF8": "1"}
ENVIRONMENT |= dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")
T = TypeVar("T")


class ProgramLimits(Settings):
    seconds: PositiveInt = 10
    """The processor time of a program with all its tests, or on one case of standard input."""
    memory_mb: int = Field(512, ge=64)
    """A program's memory."""
    output_kb: PositiveInt = 1024
    """What a program may print."""


class Program(NamedTuple):
    source: str
    tests: str = ""
    examples: tuple[tuple[str, str], ...] = ()  # calls, each with the value that it should give


class Output(NamedTuple):
    digest: str | None  # None if the call failed
    as_expected: bool


class _Ended(NamedTuple):
    report: str | None  # None unless it ran to its end
    printed: str
    status: int


def run_programs(
    programs: Sequence[Program], limits: ProgramLimits
) -> list[list[Output] | Ungraded | None]:
    """Each one's outputs on its examples; None if it fails, or a test does, or it hits a limit."""

    def run(program: Program, bubblewrap: str | None) -> list[Output] | None:
        report = _run(program._asdict(), limits, bubblewrap).report
        with suppress(ValueError, TypeError):
            return [Output(*one) for one in json.loads(report or "")]
        return None

    distinct = [*dict.fromkeys(programs)]
    outputs = dict(zip(distinct, _each(run, distinct, limits), strict=True))
    return [outputs[program] for program in programs]


def run_scripts(
    scripts: Sequence[tuple[str, Sequence[Sequence[str]]]],
    same: Callable[[str, str], bool],
    limits: ProgramLimits,
) -> list[bool | Ungraded]:
    """Whether each source prints the right output for every case of standard input."""

    def passes(script: tuple[str, Sequence[Sequence[str]]], bubblewrap: str | None) -> bool:
        source, cases = script
        for given, expected in cases:
            room = {"output_kb": limits.output_kb + len(expected.encode()) // 512}
            ended = _run({"script": source}, limits.model_copy(update=room), bubblewrap, given)
            if ended.status or not same(ended.printed, expected):
                return False
        return True

    return _each(passes, scripts, limits)


def _each(
    run: Callable[[Any, str | None], T], jobs: Sequence[Any], limits: ProgramLimits
) -> list[T | Ungraded]:
    if not jobs:
        return []
    bubblewrap = check_sandbox(limits)

    def attempt(job: Any) -> T | Ungraded:
        try:
            return run(job, bubblewrap)
        except Ungraded as failure:
            return failure
        except OSError as error:
            return Ungraded(f"the sandbox could not start ({error})")

    # Its threads are daemons, so Ctrl-C waits for no program, and the sandbox dies with them.
    with ThreadPool(usable_cores()) as threads:
        return threads.map(attempt, jobs, chunksize=1)


def check_sandbox(limits: ProgramLimits | None = None) -> str | None:
    """The bubblewrap that works here with these limits, or None if the user does without."""
    bubblewrap = None
    if os.environ.get(OPT_OUT) == "none":
        notice_once(f"warning: {OPT_OUT}=none, so the model's programs run with all your rights")
    elif not (bubblewrap := shutil.which("bwrap")):
        raise _refusal("it is not installed", "Install the package `bubblewrap`.")
    _try_out(bubblewrap, limits or ProgramLimits())
    return bubblewrap


def is_installed() -> bool:
    return os.environ.get(OPT_OUT) == "none" or bool(shutil.which("bwrap"))


def _refusal(fault: str, remedy: str) -> InputError:
    return InputError(
        f"a model's programs run only under bubblewrap, and {fault}. {remedy} If this whole "
        f"machine is disposable, {OPT_OUT}=none runs them without it."
    )


@functools.cache
def _try_out(bubblewrap: str | None, limits: ProgramLimits) -> None:
    try:
        if _run(Program("import math")._asdict(), limits, bubblewrap).report is None:
            raise InputError(f"no program can run within task.limits ({limits})")
    except Ungraded as failure:
        if "task.limits" in str(failure):
            raise InputError(str(failure)) from None
        raise _refusal(str(failure), remedy(bubblewrap)) from None


def is_importable(module: str) -> bool:
    """Whether a program finds it: in Python's own library, or installed beside branchwise."""
    found = importlib.machinery.PathFinder.find_spec(module, site.getsitepackages())
    return module in sys.stdlib_module_names or found is not None


def _run(
    job: dict[str, Any], limits: ProgramLimits, bubblewrap: str | None, given: str = ""
) -> _Ended:
    """Raises Ungraded where the sandbox or the machine has failed, and not the program."""
    token, python = secrets.token_hex(), Path(sys.executable).resolve()
    job = job | {"limits": limits.model_dump(), "token": token, "path": site.getsitepackages()}
    with ExitStack() as files:
        order, stdin = (
            files.enter_context(_file(one.encode())) for one in (json.dumps(job), given)
        )
        report, printed, errors = (files.enter_context(_file()) for _ in range(3))
        passed = [order.fileno(), report.fileno()]
        script = Path(__file__).with_name("inside.py").read_text()
        command, folder = [str(python), "-S", "-c", script, *map(str, passed)], "/"
        if bubblewrap:
            passed.append(files.enter_context(_file(seccomp_filter())).fileno())
            command = [bubblewrap, *_walls(python), "--seccomp", str(passed[-1]), *command]
        else:
            folder = files.enter_context(tempfile.TemporaryDirectory())
        with subprocess.Popen(
            command,
            stdin=stdin,
            stdout=printed,
            stderr=errors,
            cwd=folder,
            env=ENVIRONMENT,
            pass_fds=passed,
            start_new_session=True,
        ) as process:
            _wait(process, WALL_SECONDS_A_CPU_SECOND * limits.seconds)
        _, started, *outputs = [*_text(report).split(token), None]
        if started is None:
            said = _text(errors).strip().rpartition("\n")[2]
            raise Ungraded(f"the sandbox could not start ({said:.200})")
        return _Ended(outputs[0] if outputs else None, _text(printed), process.returncode)


def _wait(process: "subprocess.Popen[bytes]", seconds: float) -> None:
    """A program that sleeps past its time has failed. One that was kept waiting has not."""

    def end() -> None:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)

    atexit.register(end)  # while it starts, bubblewrap's child does not yet die with its parent
    try:
        if process.wait(seconds) in (-signal.SIGKILL, 128 + signal.SIGKILL):
            raise Ungraded("the program was killed from outside, as when memory runs out")
    except subprocess.TimeoutExpired:
        with suppress(psutil.NoSuchProcess):
            family = [parent := psutil.Process(process.pid), *parent.children(recursive=True)]
            if any(one.status() != psutil.STATUS_SLEEPING for one in family):
                raise Ungraded("the machine was too busy to give the program its time") from None
    finally:
        atexit.unregister(end)
        end()


def _file(content: bytes = b"") -> IO[bytes]:
    """In memory, which a full disk cannot fail. No pipe would do, as output is limited by size."""
    file = os.fdopen(os.memfd_create("sandbox"), "w+b")
    file.write(content)
    file.seek(0)
    return file


def _text(file: IO[bytes]) -> str:
    file.seek(0)
    return file.read().decode(errors="replace")


def _walls(python: Path) -> list[str]:
    libraries = [str(Path(sys.base_prefix, "lib").resolve()), *site.getsitepackages()]
    return [
        *("--unshare-all", "--die-with-parent", "--new-session", "--cap-drop", "ALL"),
        *(
            part
            for path in [*SYSTEM, *libraries, str(python)]
            for part in ("--ro-bind-try", path, path)
        ),
        # Containers refuse to mount /proc, from which the loader would learn where Python lies.
        *("--setenv", "LD_ORIGIN_PATH", str(python.parent)),
        *("--dev", "/dev", "--chdir", "/"),
        *(part for path in ("/dev", "/") for part in ("--remount-ro", path)),
    ]
