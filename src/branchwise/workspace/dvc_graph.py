"""The stages of a workspace, as DVC resolves them from dvc.yaml and params.yaml."""

import itertools
import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.settings import unknown

# Without that flag, stages that end together lose each other's entries in dvc.lock.
DVC = (sys.executable, "-m", "dvc", "--wait-for-lock")
_PROGRAM = re.compile(r"[\w/]+\.py|[\w.]+:\w+")


class Stage(NamedTuple):
    name: str
    command: str
    deps: list[str]  # paths, from the workspace's root
    params: list[str]  # dotted keys of params.yaml
    outs: list[str]
    parents: list[str]  # stages
    meta: dict[str, Any]

    @property
    def _program(self) -> list[str]:
        """The command's words, from the script or the `module:function` that it runs."""
        words = self.command.split()
        return [*itertools.dropwhile(lambda word: not _PROGRAM.fullmatch(word), words)]

    @property
    def script(self) -> str:
        """`sft` for stages/sft.py, or else the user's `module:function`."""
        return next(iter(self._program), "").removeprefix("stages/").removesuffix(".py")

    @property
    def entry(self) -> str:
        return next(iter(self._program[1:]), "")

    @property
    def code(self) -> list[str]:
        """Where it begins, as modules and `module:function`."""
        if ":" in self.script or not self._program:
            return self._program[:1]
        file = self._program[0].removesuffix(".py").replace("/", ".")
        return [file, f"branchwise.{file}:main"]


def stale_stages(root: Path, *targets: str) -> set[str]:
    """Those that are out of date by themselves, whatever their parents may yet do."""
    command = [*DVC, "status", "--json", *targets]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(f"dvc status failed: {done.stderr.strip()}")
    return set(json.loads(done.stdout))


def needed_for(targets: Sequence[str], stages: dict[str, Stage]) -> dict[str, Stage]:
    """The targets and all above them. `search` stands for every `search@NAME`; none, for all."""
    names = {name: {name, name.partition("@")[0]} for name in stages}
    if stray := {*targets}.difference(*names.values()):
        raise InputError(unknown("stage", min(stray), stages))
    wanted = {name for name in stages if names[name] & {*targets} or not targets}
    for name in reversed(stages):
        if name in wanted:
            wanted.update(stages[name].parents)
    return {name: stage for name, stage in stages.items() if name in wanted}


def stage_environment() -> dict[str, str]:
    """In which a stage's `python` is this one, and its output arrives as it is written."""
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    return os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
