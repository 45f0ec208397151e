"""Changing params.yaml from a program, with its comments kept."""

import functools
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel.yaml import YAML, AliasEvent, CommentedMap, CommentedSeq
from ruamel.yaml.emitter import RoundTripEmitter
from ruamel.yaml.scalarbool import ScalarBoolean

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


def without_aliases(content: Any) -> Any:
    """A copy with every alias and merge written out. `dvc exp run -S` cannot change an alias."""
    if isinstance(content, CommentedMap):
        plain: Any = CommentedMap((key, without_aliases(own)) for key, own in content.items())
    elif isinstance(content, CommentedSeq):
        plain = CommentedSeq(map(without_aliases, content))
    else:  # an anchored scalar has a class of its own
        is_anchored = getattr(getattr(content, "anchor", None), "value", None)
        kinds = (bool,) if isinstance(content, ScalarBoolean) else (int, float, str)
        return (
            next(k(content) for k in kinds if k is bool or isinstance(content, k))
            if is_anchored
            else content
        )
    plain.ca.items.update(content.ca.items)
    plain.ca.comment, plain.ca.end = content.ca.comment, content.ca.end
    if content.fa.flow_style():
        plain.fa.set_flow_style()
    return plain


def has_aliases(path: Path) -> bool:
    return any(
        isinstance(event, AliasEvent)
        for event in YAML(typ="safe", pure=True).parse(path.read_text("utf-8"))
    )


class _Emitter(RoundTripEmitter):
    """The C reader, which DVC takes if it is installed, refuses a bare colon within braces."""

    def analyze_scalar(self, scalar: Any) -> Any:
        analysis = super().analyze_scalar(scalar)
        analysis.allow_flow_plain &= ":" not in scalar
        return analysis


def write_yaml(path: Path, content: Any) -> None:
    writer = YAML()
    writer.Emitter = _Emitter
    writer.width = 100
    writer.representer.ignore_aliases = lambda *_: True
    with atomic(path) as draft:
        writer.dump(content, draft)


def change_params(root: Path, changes: Mapping[str, Any]) -> Params:
    """Keys are dotted. The file is left as it was unless the result is valid."""
    content = without_aliases(read_yaml(root / layout.PARAMS, keep_comments=True))
    for dotted, value in changes.items():
        set_key(content, dotted, value)
    params = Params.parse(content, where=str(layout.PARAMS))
    if changes:
        write_yaml(root / layout.PARAMS, content)
    return params
