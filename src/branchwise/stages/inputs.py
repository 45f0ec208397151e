"""Note what DVC cannot see for itself: each stage's code, outside models and libraries."""

from pathlib import Path

from branchwise.stages.runtime import StageRun
from branchwise.workspace import layout
from branchwise.workspace.dvc_graph import read_stages
from branchwise.workspace.inputs import write_inputs
from branchwise.workspace.template import check_current


def main(run: StageRun) -> None:
    check_current(Path())  # before new code makes DVC delete any output
    written = write_inputs(read_stages(Path()).values(), run.params)
    for stale in {*layout.INPUTS.glob("*.json")} - {*written}:
        stale.unlink()
