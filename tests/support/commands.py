"""Running the real commands, as a user would."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

from branchwise.runtime.preloading import OWNER

ROOT = Path(__file__).parents[2]
BIN = Path(sys.executable).parent


def activated(bin=BIN, **variables):
    """`bin` comes first on the PATH, as in an activated environment."""
    environment = os.environ | {"PATH": f"{bin}{os.pathsep}{os.environ['PATH']}", "PYTHONPATH": ""}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)  # a new environment would compile every time
    environment.pop("PYTEST_CURRENT_TEST", None)  # so that all tests' stages share their imports
    environment[OWNER] = str(os.getpid())
    environment |= variables
    return {name: str(value) for name, value in environment.items() if value is not None}


def run(*command, cwd=None, status=0, bin=BIN, **variables):
    environment = activated(bin, **variables)
    done = subprocess.run(
        [*map(str, command)], cwd=cwd, env=environment, capture_output=True, text=True, check=False
    )
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def stages_run(done):
    """Apart from `inputs`, which always runs."""
    return [name for name in re.findall(r"Running stage '(.*)'", done.stdout) if name != "inputs"]


def stale(workspace, *targets, **variables):
    run("dvc", "repro", "inputs", cwd=workspace, **variables)
    status = run("dvc", "status", "--json", *targets, cwd=workspace, **variables).stdout
    return {*json.loads(status)} - {"inputs"}


def rows(text):
    return [json.loads(line) for line in text.splitlines()]


def program(*names):
    """The first of these that is installed. CI installs all, and so may skip nothing."""
    if found := next(filter(None, map(shutil.which, names)), None):
        return found
    return (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {names[0]}")


@contextmanager
def running(*command, cwd=None, log=os.devnull, **variables):
    with Path(log).open("w") as output:
        process = subprocess.Popen(
            [*map(str, command)],
            cwd=cwd,
            env=activated(**variables),
            stdout=output,
            stderr=output,
            start_new_session=True,
            # A test run in the background ignores Ctrl-C, and would pass that on.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def until(condition, seconds=120, pause=0.05):
    """The condition's first true value. The limit only keeps a broken test from hanging."""
    deadline = time.monotonic() + seconds
    while time.monotonic() < deadline:
        with suppress(OSError):
            if value := condition():
                return value
        time.sleep(pause)
    raise AssertionError("it never happened")


def get(url):
    with urllib.request.urlopen(url) as reply:
        return reply.read().decode()


def commit(folder):
    run("git", "add", "--all", cwd=folder)
    run("git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "All", cwd=folder)
    return run("git", "rev-parse", "HEAD", cwd=folder).stdout.strip()
