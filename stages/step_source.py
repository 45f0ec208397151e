"""Pin the file that an entry of `step_labels` imports, so that the others need no raw data."""

from branchwise.pipeline.stage import entry_name, stage
from branchwise.files import fingerprint, write_json
from branchwise.pipeline import layout

with stage() as params:
    file = params.step_labels[entry_name()].file
    pin = file and fingerprint(layout.RAW / file)
    write_json(layout.CHECKS / f"steps-{entry_name()}.json", {"format_version": 1, "file": pin})
