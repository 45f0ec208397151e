"""The stages of a workspace, as DVC resolves them from dvc.yaml and params.yaml."""

import itertools
import json
import os
import re
import sqlite3
import subprocess
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.settings import unknown
from branchwise.workspace import layout
from branchwise.workspace.params import read_yaml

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


@contextmanager
def between_dvc_writes(root: Path) -> Iterator[Any]:
    """DVC rewrites dvc.lock in place. It holds this lock then, but not while a stage runs."""
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        with Repo(str(root), _wait_for_lock=True) as repo, repo.lock:
            yield repo
    except DvcException as error:
        raise InputError(f"DVC cannot read this workspace: {error}") from None
    except sqlite3.OperationalError as error:
        raise OSError(f"DVC cannot write its own state, as on a full disk: {error}") from None


def read_stages(root: Path) -> dict[str, Stage]:
    """Each after its parents."""
    import networkx

    with between_dvc_writes(root) as repo:
        graph = repo.index.graph  # an edge leads from a stage to one that it needs
        ordered = (one for one in networkx.dfs_postorder_nodes(graph) if not one.is_data_source)
        return {stage.name: _stage(stage, graph.successors(stage)) for stage in ordered}


def running_stage(root: Path, script: str, entry: str, name: str | None) -> Stage:
    """Without its parents. `name` is known if DVC has started it."""
    from dvc.dvcfile import load_file
    from dvc.stage.loader import StageLoader

    with between_dvc_writes(root) as repo:
        file = load_file(repo, str(root / layout.PIPELINE))
        defined = StageLoader(file, file.contents)  # without dvc.lock, which is slow to read
        if not name:
            found = defined.values()
        else:
            found = [defined[name] if name in defined else repo.stage.get_target(name)]
        stages = [_stage(stage) for stage in found if not stage.is_data_source]
    for stage in stages:
        if name or (stage.script, stage.entry) == (script, entry):
            return stage
    raise InputError(f"dvc.yaml and params.yaml have no stage that runs {script} {entry}".strip())


def stale_stages(root: Path, *targets: str) -> set[str]:
    """Those that are out of date by themselves, whatever their parents may yet do."""
    command = [*DVC, "status", "--json", *targets]
    done = subprocess.run(command, cwd=root, capture_output=True, text=True, check=False)
    if done.returncode:
        raise InputError(f"dvc status failed: {done.stderr.strip()}")
    return set(json.loads(done.stdout))


def outdated_outputs(root: Path, folder: Path) -> set[str]:
    """The outputs in `folder` whose stage would now get other inputs than it ran with.

    An input that is not here, as in a clone that has pulled only some, counts as unchanged.
    """

    def has_changed(dependency: Any) -> bool:
        (status,) = [*dependency.workspace_status().values()] or [None]
        return "modified" in (status.values() if isinstance(status, dict) else [status])

    if not (root / layout.LOCK).is_file():
        return set()
    with between_dvc_writes(root) as repo:
        stages = {
            stage: _stage(stage).outs for stage in repo.index.stages if not stage.is_data_source
        }
        within = {
            s: [out for out in outs if Path(out).is_relative_to(folder)]
            for s, outs in stages.items()
        }
        return {
            out
            for stage, outs in within.items()
            if outs and any(has_changed(dep) for dep in stage.deps if dep.hash_info)
            for out in outs
        }


def _stage(stage: Any, parents: Iterable[Any] = ()) -> Stage:
    def paths(files: Iterable[Any]) -> list[str]:
        return [Path(os.path.relpath(one.fs_path, stage.repo.root_dir)).as_posix() for one in files]

    own_params = [file for file in stage.params if file.def_path == str(layout.PARAMS)]
    return Stage(
        stage.name,
        stage.cmd if isinstance(stage.cmd, str) else " && ".join(stage.cmd),
        paths(dep for dep in stage.deps if dep not in own_params),
        [key for file in own_params for key in file.params],
        paths(stage.outs),
        [parent.name for parent in parents if not parent.is_data_source],
        stage.meta or {},
    )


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


def versions(root: Path) -> list[dict[str, str]]:
    locked = read_yaml(root / layout.LOCK)["stages"]
    return [
        {"path": out["path"], "stage": name, "md5": out["md5"]}
        for name in read_stages(root)
        for out in locked.get(name, {}).get("outs", [])
        if not out["path"].startswith(("reports/", str(layout.INPUTS)))
    ]
