"""Pin the file that an entry of `step_labels` imports, so that the others need no raw data."""

from branchwise.files import fingerprint, write_json
from branchwise.stages.runtime import StageRun
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    file = params.step_labels[run.entry].file
    pin = file and fingerprint(layout.RAW / file)
    write_json(layout.CHECKS / f"steps-{run.entry}.json", {"format_version": 1, "file": pin})
