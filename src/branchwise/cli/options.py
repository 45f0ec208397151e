"""What several commands do with their options, given the workspace that they run in."""

import json
import re
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.files import Row, json_line, write_jsonl
from branchwise.models.cards import CARD, VerifierCard
from branchwise.progress import notice_once
from branchwise.tasks.cells import Columns
from branchwise.workspace import layout
from branchwise.workspace.create import find_workspace
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import decided
from branchwise.workspace.template import why_outdated


class Workspace(NamedTuple):
    root: Path
    params: Params


def workspace_for(
    task: str | None, policy: str | None = None, verifiers: Iterable[str] | None = None
) -> Workspace | None:
    """The surrounding workspace, unless the user asks for a task that it has nothing to do with.

    To name a policy, and a verifier that was trained for a task, is to ask for that task.
    """
    root = find_workspace()
    if root is None:
        return None
    if policy and not task:
        trained = (name for name in verifiers or () if Path(name, CARD).is_file())
        task = next((VerifierCard.load(name).task.get("name") for name in trained), None)
    sys.path.append(str(root.resolve()))  # for its plugins
    if reason := why_outdated(root):
        notice_once(f"warning: {reason}")
    params = decided(Params.load(root / layout.PARAMS), root)
    return (
        Workspace(root, params) if task in (None, params.task.name, *params.data.splits) else None
    )


def required_workspace() -> Workspace:
    if found := workspace_for(None):
        return found
    raise InputError("this is not a workspace; make one with `branchwise init DIR`")


def task_settings(workspace: Workspace | None, task: str | None) -> dict[str, Any]:
    if workspace and task in (None, workspace.params.task.name):
        return workspace.params.task.model_dump(exclude_none=True)
    return {"name": task} if task else {}


def assignments(option: str, texts: list[str] | None) -> dict[str, Any]:
    """KEY=VALUE pairs. A value is text for the settings to interpret, or null, or JSON."""
    values = {}
    for text in texts or []:
        key, equals, value = text.partition("=")
        if not (key and equals):
            raise InputError(f"{option} {text}: expected KEY=VALUE")
        try:
            is_json = value == "null" or value.startswith(('"', "[", '{"'))
            if key.strip().endswith("separator") and not is_json:
                value = re.sub(r"\\[nrt\\]", lambda escape: json.loads(f'"{escape[0]}"'), value)
            values[key.strip()] = json.loads(value) if is_json else value
        except ValueError as error:
            raise InputError(f"{option} {key}: not valid JSON: {error}") from None
    return values


def columns_of(option: list[str] | None, workspace: Workspace | None, file: Path | None) -> Columns:
    """The workspace's column names hold for its own files; the option overrides them."""
    named = {}
    if workspace and file:
        own = {(workspace.root / path).resolve() for path in workspace.params.data.files.values()}
        named = workspace.params.data.columns.model_dump() if file.resolve() in own else {}
    return Columns.parse(named | assignments("--column", option), where="--column")


def check_bundle_alone(bundle: str | None, **others: object) -> None:
    if bundle and (named := [name for name, value in others.items() if value]):
        raise InputError(f"--{named[0]} does not go with --bundle, which has its own")


def check_outputs(source: Path | None, *outputs: Path | None) -> None:
    taken = [source.resolve()] if source else []
    for output in filter(None, outputs):
        if output.resolve() in taken:
            raise InputError(f"{output} is named twice; writing it would lose the other's content")
        if output.exists() and not output.is_file():
            raise InputError(f"{output} is not a regular file")
        taken.append(output.resolve())


def emit(rows: Iterable[Row], output: Path | None) -> None:
    if output:
        write_jsonl(output, rows)
    else:
        sys.stdout.writelines(map(json_line, rows))
