"""What a workspace of 0.1 had, or lacked."""

from pathlib import Path

from branchwise.data.imported import save_samples
from branchwise.files import read_versioned, write_json
from branchwise.workspace import layout
from branchwise.workspace.dvc_graph import Stage

FIRST_RECORD = Path(__file__).with_name("first_template.json")  # as 0.1 would have written it
CODE_LINK = "src/branchwise"  # through which its stages depended on the installed code
OLD_LINEAGE = "lineage.json"  # in the folder of each model and run


def remove_code_link(root: Path) -> None:
    if (link := root / CODE_LINK).is_symlink():
        link.unlink()
        if not any(link.parent.iterdir()):
            link.parent.rmdir()


def add_no_samples(root: Path) -> None:
    """The output of the stage `samples`, for a workspace that imports none."""
    save_samples(root / layout.SAMPLES, {})


def add_new_outputs(stage: Stage, root: Path) -> None:
    if layout.STATES.as_posix() in stage.outs and not (root / layout.STATES).exists():
        from branchwise.verifiers.store import write_states

        write_states(root / layout.STATES, [])
    lineage = layout.lineage_of(stage.name)
    if lineage.as_posix() in stage.outs and not (root / lineage).exists():
        folders = [out for out in stage.outs if (root / out).is_dir()]
        inside = (file for out in folders for file in (root / out).rglob(OLD_LINEAGE))
        blank = {"format_version": 1, "stage": stage.name, "data": {}, "models": {}, "code": {}}
        record = next((read_versioned(file, 1) for file in inside), blank)
        write_json(root / lineage, record | {"artifacts": folders})
