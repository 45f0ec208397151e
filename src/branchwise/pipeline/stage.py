"""For stage scripts that were written for 0.1. Each begins by importing from this module.

In a workspace that has not been upgraded, that import stops the stage and loses nothing. After
the upgrade, it serves the stages that the user had added.
"""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from branchwise.errors import InputError, plain_errors
from branchwise.files import fingerprint, remove, write_json
from branchwise.stages import runtime
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.template import why_outdated


@contextmanager
def _stage(sharded: bool = False, trains: bool = False) -> Iterator[Params]:
    with plain_errors():
        yield Params.load()


@contextmanager
def _resumable(name: str, *inputs: Any) -> Iterator[Path]:
    (scratch := layout.PROGRESS / name / fingerprint(*inputs)).mkdir(parents=True, exist_ok=True)
    yield scratch
    remove(scratch)


_NAMES = {
    "stage": _stage,
    "resumable": _resumable,
    "entry_name": lambda: sys.argv[1],
    "save_work": lambda path, figures: write_json(path, {"format_version": 1} | figures),
    "save_curve": runtime.save_curve,
    "stored_task": runtime.stored_task,
    "held_out_questions": runtime.held_out_questions,
}


def __getattr__(name: str) -> Any:
    if not name.startswith("_") and (reason := why_outdated(Path())):
        with plain_errors():
            _restore_outputs()
            raise InputError(reason)
    if name not in _NAMES:
        raise AttributeError(name)
    return _NAMES[name]


def _restore_outputs() -> None:
    """DVC has deleted them before it started the stage, and still has them in its cache."""
    from dvc.repo import Repo

    if name := os.environ.get("DVC_STAGE"):
        with Repo() as repo:
            for out in repo.stage.get_target(name).outs:
                if out.hash_info and not out.exists:
                    out.checkout(allow_missing=True)
