"""Prints docs/settings.md, from the settings classes and the docstrings under their fields."""

import ast
import inspect
import itertools
import json
import typing
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel
from pydantic.fields import FieldInfo

from branchwise.engine.settings import EngineSettings
from branchwise.search.declaration import ALWAYS, METHODS, declared
from branchwise.search.settings import SearchSettings
from branchwise.solver.settings import SolverSettings
from branchwise.training.settings import Optimisation, ValueTraining
from branchwise.workspace.params import Params
from branchwise.workspace.sections import SearchRun

Kind = type[BaseModel]

INTRODUCTION = """\
# Settings

This page lists every key of a workspace's `params.yaml`. `branchwise solve --set KEY=VALUE` takes
the keys under [search](#search), [verifiers of a search](#verifiers-of-a-search) and
[the engine](#the-engine), and `task.KEY` for those of the [task](#task). Built-in tasks have their
own defaults for `depth`, `step_tokens` and `max_tokens`. An unknown key or an impossible
combination is refused before any model loads.

`make docs` generates this page from the settings classes.
"""
# Groups of keys that several sections take, and that have no place of their own in params.yaml.
SHARED: dict[Kind, str] = {
    SearchSettings: "Search",
    SolverSettings: "Verifiers of a search",
    EngineSettings: "The engine",
    SearchRun: "An entry of searches",
    Optimisation: "Every trainer",
    ValueTraining: "Verifiers and heads",
}


def page() -> str:
    titles: dict[Kind, str] = {Params: "Sections", **SHARED}
    _add_nested(Params, "", titles)
    return "\n".join([INTRODUCTION, *(_section(kind, titles) for kind in titles)])


def _add_nested(kind: Kind, path: str, titles: dict[Kind, str]) -> None:
    for name, field in kind.model_fields.items():
        for nested in (one for one in _parts(field.annotation) if _is_kind(one)):
            if nested not in titles:
                titles[nested] = f"{path}.{name}".lstrip(".")
                _add_nested(nested, titles[nested], titles)


def _section(kind: Kind, titles: dict[Kind, str]) -> str:
    others = [base for base in kind.__mro__[1:] if base in titles]
    inherited = [_link(titles[base]) for base in others]
    # Its own keys are those of its bases too, where these have no section.
    parts: list[Any] = [
        one for one in kind.__mro__ if _is_kind(one) and not any(issubclass(o, one) for o in others)
    ]
    parts = [one for one in parts if one.model_fields and inspect.get_annotations(one)]
    lines = [f"## {titles[kind]}", ""]
    if inherited:
        lines += [f"It also takes the keys under {', '.join(inherited)}.", ""]
    lines += ["| Key | Default | Meaning |", "| --- | --- | --- |"]
    meanings = {name: text for part in parts for name, text in _docstrings(part)}
    for name in (name for part in parts for name in inspect.get_annotations(part)):
        if field := kind.model_fields.get(name):
            notes = [meanings[name], *_notes(field, titles)]
            notes += [_readers(name)] if kind is SearchSettings and name not in ALWAYS else []
            lines.append(f"| `{name}` | {_default(field)} | {' '.join(notes)} |")
    return "\n".join(lines) + "\n"


def _docstrings(kind: Kind) -> Iterator[tuple[str, str]]:
    (definition,) = ast.parse(inspect.getsource(kind)).body
    assert isinstance(definition, ast.ClassDef)
    for statements in itertools.pairwise(definition.body):
        match statements:
            case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                yield name, " ".join(text.split())


def _notes(field: FieldInfo, titles: dict[Kind, str]) -> Iterator[str]:
    parts = [*_parts(field.annotation)]
    literals = (typing.get_args(one) for one in parts if typing.get_origin(one) is Literal)
    if len(choices := [f"`{choice}`" for own in literals for choice in own]) > 1:
        yield f"Choices: {', '.join(choices)}."
    yield from (f"See {_link(titles[one])}." for one in parts if _is_kind(one))


def _readers(key: str) -> str:
    readers = [f"`{method}`" for method in METHODS if key in (declared(method).reads or ())]
    others = [f"`{method}`" for method in METHODS if f"`{method}`" not in readers]
    if len(others) < len(readers):
        return f"Ignored by {', '.join(others)}."
    return f"Read by {', '.join(readers)}."


def _default(field: FieldInfo) -> str:
    if field.is_required():
        return "required"
    value = field.default
    if value is None or value in ({}, ()) or isinstance(value, BaseModel):
        return ""
    is_word = isinstance(value, str) and value.strip()
    return f"`{value if is_word else json.dumps(value)}`"


def _parts(annotation: Any) -> Iterator[Any]:
    yield annotation
    for argument in typing.get_args(annotation):
        yield from _parts(argument)


def _is_kind(part: Any) -> bool:
    return inspect.isclass(part) and not typing.get_args(part) and issubclass(part, BaseModel)


def _link(title: str) -> str:
    return f"[{title.lower()}](#{title.lower().replace(' ', '-').replace('.', '')})"


if __name__ == "__main__":
    print(page(), end="")
