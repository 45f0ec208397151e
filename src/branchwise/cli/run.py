"""`branchwise run`: `dvc repro`, with a short account of it."""

import functools
import os
import subprocess
from contextlib import chdir
from pathlib import Path
from typing import Any

from branchwise.cli.options import required_workspace
from branchwise.cli.watching import Watcher
from branchwise.cli.workspaces import Wishes, changes_of, planned
from branchwise.errors import BAD_INPUT, InputError
from branchwise.progress import WATCHED, notice
from branchwise.runtime.process import die_with
from branchwise.workspace import create, layout, timing
from branchwise.workspace.dvc_graph import DVC, stage_environment
from branchwise.workspace.dvc_internals import read_stages
from branchwise.workspace.params import Params, read_yaml

LOG = layout.PROGRESS / "run.log"
INTERRUPTED = 130


def run_pipeline(folder: Path | None, wishes: Wishes) -> int:
    """Returns the exit status."""
    if not (folder := folder or create.find_workspace()):
        raise InputError("name a folder for the run, as in `run DIR --model MODEL --data FILE`")
    if create.is_workspace(folder):
        _check_same(folder, wishes)
        create.make_folders(folder)
    elif wishes == Wishes():
        raise InputError(f"{folder} is no workspace; to make it one, give --model and --data")
    else:
        create.init(folder, *planned(wishes), wishes.data)
    with chdir(folder):
        if status := _reproduce(required_workspace().params, folder / LOG):
            return status
        from branchwise.stages.report.sections import Report

        print(Report(required_workspace().params).summary(), flush=True)
    within = "" if folder.resolve() == Path.cwd() else f" Its commands work within {folder}."
    notice(f"The whole report is {folder / layout.PAGE}.{within}")
    return 0


def _check_same(folder: Path, wishes: Wishes) -> None:
    """The command that made a workspace also continues it, and no other options change it."""
    params = read_yaml(folder / layout.PARAMS)

    def holds(found: Any, wanted: Any) -> bool:
        if not isinstance(wanted, dict):
            return bool(found == wanted)
        return isinstance(found, dict) and all(holds(found.get(k), wanted[k]) for k in wanted)

    for dotted, value in changes_of(wishes).items():
        nested = functools.reduce(lambda inner, key: {key: inner}, dotted.split(".")[::-1], value)
        if not holds(params, nested):
            raise InputError(
                f"{folder} was made with another `{dotted}`; change that in its {layout.PARAMS}, "
                "or choose another folder"
            )
    if wishes.recipe:
        notice(f"{folder} exists, so it runs as its {layout.PARAMS} says, whatever the --recipe.")
    if wishes.data:
        if not wishes.data.is_file():
            raise InputError(f"{wishes.data}: no such file")
        copy = folder / Params.load(folder / layout.PARAMS).data.files.get("train", "")
        if not (copy.is_file() and copy.read_bytes() == wishes.data.read_bytes()):
            raise InputError(
                f"{folder} has other problems than {wishes.data}; copy that file over {copy} to "
                "use it there, or choose another folder"
            )


def _reproduce(params: Params, log: Path) -> int:
    """In the working directory. `log` is how the user would name the log."""
    seconds = 3600 * params.hours - timing.spent(params.rungs) if params.rungs else None
    LOG.parent.mkdir(exist_ok=True)
    with (
        LOG.open("a", buffering=1, encoding="utf-8") as file,
        Watcher([*read_stages(Path())], seconds, file) as watcher,
        subprocess.Popen(
            [*DVC, "repro"],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=stage_environment() | {WATCHED: "1"},
            errors="replace",
            preexec_fn=functools.partial(die_with, os.getpid()),
        ) as dvc,
    ):
        try:
            for line in dvc.stdout or ():
                watcher.read(line.rstrip("\n"))
        except KeyboardInterrupt:
            dvc.terminate()
            notice("Interrupted. The same command continues from here.")
            return INTERRUPTED
        if not dvc.wait():
            watcher.finish()
            return 0
    notice("\n".join([*watcher.last_words(), f"The run has failed. Its whole log is {log}."]))
    return BAD_INPUT if watcher.verdict.endswith(f"exited with {BAD_INPUT}") else 1
