"""The files that a release put into a workspace, replaced with the user's edits kept."""

import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from branchwise.files import Row, fingerprint, read_versioned, write_bytes
from branchwise.migrations.from_0_1 import CODE_LINK, FIRST_RECORD
from branchwise.workspace import layout
from branchwise.workspace.editing import write_yaml
from branchwise.workspace.layout import TEMPLATE
from branchwise.workspace.params import read_yaml
from branchwise.workspace.template import FORMAT_VERSION, read_record, template_files


def replace_template(root: Path) -> list[str]:
    """Returns what the user should know."""
    record = read_record(root) or read_versioned(FIRST_RECORD, FORMAT_VERSION)
    notes = [*_merge_pipeline(root, record["pipeline"]), *_replace_files(root, record["files"])]
    return [*notes, *_scripts_to_port(root)]


def _replace_files(root: Path, given: Mapping[str, str]) -> Iterator[str]:
    new = {name: fingerprint(TEMPLATE / name) for name in template_files()}
    for name in {**given, **new}:
        path = root / name
        edited = path.exists() and fingerprint(path) not in (given.get(name), new.get(name))
        if edited and (given.get(name) == new.get(name) or path.suffix != ".py"):
            continue
        if edited:
            aside = path.with_name(f"{path.name}.yours-{fingerprint(path)[:6]}")
            shutil.copyfile(path, aside)
            yield (
                f"You had edited {name}, whose code is now in the package. Your version is kept "
                f"as {aside.name}, and no longer runs."
            )
        if name in new:
            write_bytes(path, (TEMPLATE / name).read_bytes())
        else:
            path.unlink(missing_ok=True)


def _scripts_to_port(root: Path) -> Iterator[str]:
    for script in sorted([*root.glob("stages/*.py"), *(root / layout.PLUGINS).rglob("*.py")]):
        if b"branchwise.pipeline" in script.read_bytes():
            yield (
                f"{script.relative_to(root)} imports branchwise.pipeline, which is gone. Make it a "
                "function of a StageRun, and run that with `branchwise stage MODULE:FUNCTION`."
            )


def _merge_pipeline(root: Path, given: Row) -> Iterator[str]:
    users = read_yaml(root / layout.PIPELINE, keep_comments=True)
    plain, new = read_yaml(root / layout.PIPELINE), read_yaml(TEMPLATE / layout.PIPELINE)
    if plain == given:
        write_bytes(root / layout.PIPELINE, (TEMPLATE / layout.PIPELINE).read_bytes())
    elif plain != new:
        merged = _without_link(three_way(given, plain, new))
        own = [name for name in plain["stages"] if name not in {**given["stages"], **new["stages"]}]
        # What is the user's alone keeps its comments.
        for name in (name for name in own if merged["stages"][name] == plain["stages"][name]):
            merged["stages"][name] = users["stages"][name]
        if merged != plain:
            aside = root / f"{layout.PIPELINE}.yours-{fingerprint(root / layout.PIPELINE)[:6]}"
            shutil.copyfile(root / layout.PIPELINE, aside)
            write_yaml(root / layout.PIPELINE, merged)
            yield f"Your changes to dvc.yaml are merged into the new one. The old is {aside.name}."


def three_way(given: Any, users: Any, new: Any) -> Any:
    """`new`, with the changes that lead from `given` to `users`. In a conflict, those win."""
    if users == given:
        return new
    if isinstance(users, dict) and isinstance(new, dict):
        given = given if isinstance(given, dict) else {}
        merged = {k: three_way(given.get(k), users.get(k), new.get(k)) for k in {**new, **users}}
        return {key: value for key, value in merged.items() if value is not None}
    if isinstance(users, list) and isinstance(new, list):
        given = given if isinstance(given, list) else []
        kept = [item for item in new if item in users or item not in given]
        return kept + [item for item in users if item not in given and item not in new]
    return new if users is None and given is None else users


def _without_link(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_link(own) for key, own in value.items()}
    if isinstance(value, list):
        return [own for own in value if not str(own).startswith(CODE_LINK)]
    return value
