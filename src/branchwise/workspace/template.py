"""The files that branchwise puts into a workspace, and the record of which ones it put there."""

from importlib.metadata import version
from pathlib import Path

from branchwise.errors import InputError
from branchwise.files import Row, fingerprint, json_line, read_versioned, write_text
from branchwise.workspace import layout
from branchwise.workspace.layout import TEMPLATE
from branchwise.workspace.params import read_yaml

GATE = ".github/workflows/gate.yml"
FORMAT_VERSION = 2
TO_UPGRADE = "run `branchwise upgrade`, which keeps its results"


def template_files() -> list[str]:
    """Apart from dvc.yaml and params.yaml, which are merged and not replaced."""
    scripts = (file for name in ("stages", "flows") for file in (TEMPLATE / name).glob("*.py"))
    return [*sorted(file.relative_to(TEMPLATE).as_posix() for file in scripts), GATE]


def write_record(root: Path) -> None:
    """From it, a later upgrade tells the user's edits from what it may replace."""
    record = {"format_version": FORMAT_VERSION, "branchwise": version("branchwise")}
    record["files"] = {name: fingerprint(TEMPLATE / name) for name in template_files()}
    record["pipeline"] = read_yaml(TEMPLATE / layout.PIPELINE)
    write_text(root / layout.RECORD, json_line(record))


def read_record(root: Path) -> Row | None:
    return (
        read_versioned(path, FORMAT_VERSION) if (path := root / layout.RECORD).is_file() else None
    )


def why_outdated(root: Path) -> str | None:
    if root.resolve() == TEMPLATE:
        return None
    made_by, installed = (read_record(root) or {}).get("branchwise", "0.1"), version("branchwise")
    if made_by == installed:
        return None
    return (
        f"this workspace is from branchwise {made_by}, and {installed} is installed; {TO_UPGRADE}"
    )


def check_current(root: Path) -> None:
    if reason := why_outdated(root):
        raise InputError(reason)
