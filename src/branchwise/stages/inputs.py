"""Note what DVC cannot see for itself: each stage's code, outside models and libraries."""

import os
from pathlib import Path

from branchwise.errors import InputError
from branchwise.stages.runtime import StageRun
from branchwise.workspace import layout
from branchwise.workspace.dvc_internals import read_stages
from branchwise.workspace.editing import has_aliases
from branchwise.workspace.inputs import write_inputs
from branchwise.workspace.template import check_current


def main(run: StageRun) -> None:
    check_current(Path())  # before new code makes DVC delete any output
    if os.environ.get("DVC_EXP_BASELINE_REV") and has_aliases(layout.PARAMS):
        raise InputError(
            f"{layout.PARAMS} has YAML aliases, through which `dvc exp run -S` changes the wrong "
            "keys or none; `branchwise upgrade` writes them out"
        )
    written = write_inputs(read_stages(Path()).values(), run.params)
    for stale in {*layout.INPUTS.glob("*.json")} - {*written}:
        stale.unlink()
