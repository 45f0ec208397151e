"""Changing params.yaml from a program, with its comments kept."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML

from branchwise.errors import InputError
from branchwise.files import atomic
from branchwise.workspace import layout
from branchwise.workspace.params import Params, read_yaml


def set_key(content: Any, dotted: str, value: Any) -> None:
    *sections, key = dotted.split(".")
    try:
        functools.reduce(lambda at, name: at.setdefault(name, {}), sections, content)[key] = value
    except (AttributeError, TypeError):
        raise InputError(f"{dotted}: {'.'.join(sections)} is no section") from None


def write_yaml(path: Path, content: Any) -> None:
    writer = YAML()
    writer.width = 100
    with atomic(path) as draft:
        writer.dump(content, draft)


def change_params(root: Path, changes: Mapping[str, Any]) -> Params:
    """Keys are dotted. The file is left as it was unless the result is valid."""
    content = read_yaml(root / layout.PARAMS, keep_comments=True)
    for dotted, value in changes.items():
        set_key(content, dotted, value)
    params = Params.parse(content, where=str(layout.PARAMS))
    if changes:
        write_yaml(root / layout.PARAMS, content)
    return params
