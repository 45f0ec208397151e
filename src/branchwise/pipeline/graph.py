"""The stages of a workspace, as DVC resolves them from dvc.yaml and params.yaml."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.pipeline.params import read_yaml
from branchwise.settings import unknown


class Stage(NamedTuple):
    name: str
    command: str
    deps: list[str]  # paths, from the workspace's root
    params: list[str]  # dotted keys of params.yaml
    outs: list[str]
    parents: list[str]  # stages
    meta: dict[str, Any]


@contextmanager
def between_dvc_writes(root: Path) -> Iterator[Any]:
    """DVC rewrites dvc.lock in place. It holds this lock then, but not while a stage runs."""
    from dvc.repo import Repo

    with Repo(str(root), _wait_for_lock=True) as repo, repo.lock:
        yield repo


def read_stages(root: Path) -> dict[str, Stage]:
    """Each after its parents."""
    import networkx
    from dvc.dependency import ParamsDependency

    def paths(files: list[Any]) -> list[str]:
        return [Path(os.path.relpath(file.fs_path, repo.root_dir)).as_posix() for file in files]

    with between_dvc_writes(root) as repo:
        graph = repo.index.graph  # an edge leads from a stage to one that it needs
        return {
            stage.name: Stage(
                stage.name,
                stage.cmd,
                paths([dep for dep in stage.deps if not isinstance(dep, ParamsDependency)]),
                [key for file in stage.params for key in file.params],
                paths(stage.outs),
                [parent.name for parent in graph.successors(stage) if not parent.is_data_source],
                stage.meta or {},
            )
            for stage in networkx.dfs_postorder_nodes(graph)
            if not stage.is_data_source
        }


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
    locked = read_yaml(root / "dvc.lock")["stages"]
    return [
        {"path": out["path"], "stage": name, "md5": out["md5"]}
        for name in read_stages(root)
        for out in locked.get(name, {}).get("outs", [])
        if not out["path"].startswith("reports/")
    ]
