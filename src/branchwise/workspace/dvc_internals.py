"""All that is asked of DVC from within. DVC promises none of it, so pyproject.toml bounds it."""

import itertools
import os
import sqlite3
from collections.abc import Collection, Iterable, Iterator
from contextlib import chdir, contextmanager
from pathlib import Path
from typing import Any

from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.workspace import layout
from branchwise.workspace.dvc_graph import Stage
from branchwise.workspace.params import read_yaml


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


def versions(root: Path) -> list[dict[str, str]]:
    locked = read_yaml(root / layout.LOCK)["stages"]
    return [
        {"path": out["path"], "stage": name, "md5": out["md5"]}
        for name in read_stages(root)
        for out in locked.get(name, {}).get("outs", [])
        if not out["path"].startswith(("reports/", str(layout.INPUTS)))
    ]


def as_they_ran(root: Path, apart_from: tuple[str, ...]) -> set[str]:
    """The stages of which all is as dvc.lock has it, but for dependencies under these paths.

    Outputs that are gone are restored.
    """
    locked = read_yaml(lock).get("stages", {}) if (lock := root / layout.LOCK).exists() else {}
    with between_dvc_writes(root) as repo:
        ran = (s for s in repo.index.stages if not s.is_data_source and s.name in locked)
        return {s.name for s in ran if _is_as_it_ran(s, locked[s.name], apart_from)}


def _is_as_it_ran(stage: Any, locked: Row, apart_from: tuple[str, ...]) -> bool:
    from dvc.dependency import loads_from

    recorded = locked.get("params", {}).get(str(layout.PARAMS), {})
    now = {key: value for file in stage.params for key, value in file.read_params().items()}
    if stage.cmd != locked["cmd"] or any(now.get(key, was) != was for key, was in recorded.items()):
        return False
    for entry in (one for one in locked.get("deps", ()) if not one["path"].startswith(apart_from)):
        (dep,) = loads_from(stage, [entry["path"]])
        if not (dep.exists and dep.get_hash().value == entry.get("md5")):
            return False
    made = [out for out in stage.outs if out.hash_info]
    for out in (out for out in made if not out.exists):
        out.checkout(allow_missing=True)
    return not any(out.workspace_status() for out in made)


def commit(root: Path, names: Collection[str]) -> None:
    """`dvc commit`, which would read and write the whole of dvc.lock for each stage."""
    with chdir(root), between_dvc_writes(Path()) as repo:
        stages = [s for s in repo.index.stages if not s.is_data_source and s.name in names]
        for stage in stages:
            stage.save()
            stage.commit(relink=False)
        for file, own in itertools.groupby(stages, lambda stage: stage.dvcfile):
            file.dump_stages([*own], update_pipeline=False)


def pointers(root: Path, revision: str = "workspace") -> dict[str, str | None]:
    """The hash of each output, at a git revision."""
    with _reading(revision) as Repo, Repo(str(root)) as repo, repo.switch(revision):
        outs = repo.index.outs
        return {repo.fs.relpath(out.fs_path, repo.root_dir): out.hash_info.value for out in outs}


def fetch(root: Path, path: str, revision: str, target: Path) -> None:
    with _reading(revision) as Repo:
        Repo.get(os.fspath(root.resolve()), path, os.fspath(target), rev=revision)


@contextmanager
def _reading(revision: str) -> Iterator[Any]:
    from dvc.exceptions import DvcException
    from dvc.repo import Repo

    try:
        yield Repo
    except DvcException as error:
        raise InputError(f"cannot read the checkpoints of {revision}: {error}") from None


def default_remote(root: Path) -> tuple[Any, str] | None:
    """Its fsspec file system, and its path there."""
    from dvc.config import NoRemoteError
    from dvc.repo import Repo

    try:
        with Repo(str(root)) as repo:
            remote = repo.cloud.get_remote()
    except NoRemoteError:
        return None
    return remote.fs.fs, remote.path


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
