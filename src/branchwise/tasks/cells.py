"""Finding a row's cells by the part that they play, and reading them as text."""

import functools
import math
import re
from collections.abc import Sequence
from typing import Any, Literal

from branchwise.errors import InputError
from branchwise.settings import Settings
from branchwise.tasks.records import Record, column_key


class Columns(Settings):
    """How to read a file that does not use the usual names, or is ambiguous.

    In a nested file, a column may be a path, such as `doc.question` or `turns.0.text`.
    """

    question: str | None = None
    """The column of the question."""
    answer: str | None = None
    """The column of the right answer."""
    solution: str | None = None
    """The column of a worked solution."""
    id: str | None = None
    """The column of the problem's id."""
    group: str | None = None
    """The column whose value the variants of one problem share."""
    options: str | None = None
    """The column of the options, or `none` to leave them out."""
    template: str | None = None
    """The whole question, made of columns, as in `{hint} {question}`. Options follow it, unless it
    has `{options}`."""
    gold_is: Literal["letter", "index", "position", "text"] | None = None
    """How an answer names an option. An index counts from 0, and a position from 1."""
    several: Literal["any", "parts"] | None = None
    """Whether any one of a list of answers is right, or they are parts of one answer."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of the answers."""

    @property
    def names(self) -> list[str]:
        named = [self.question, self.answer, self.solution, self.id, self.group, self.options]
        return [column_key(name) for name in [*named, *placeholders(self.template or "")] if name]


PLACEHOLDER = re.compile(r"\{([^\W\d][\w .-]*)\}")


def placeholders(template: str) -> list[str]:
    return PLACEHOLDER.findall(template)


def how_to_set(key: str, value: str) -> str:
    return f"--column {key}={value}, or data.columns.{key} in params.yaml"


def column(record: Record, role: str, named: str | None, *usual: Sequence[str]) -> str | None:
    """The column that plays `role`. A group of `usual` names counts if the earlier are empty."""
    empty = None
    for wanted in [[column_key(named)]] if named else usual:
        if not (found := _among((*record.cells,), (*wanted,))):
            continue
        filled = [name for name in found if record.cells[name] not in (None, "")]
        if len({str(record.cells[name]).strip() for name in filled}) > 1:
            raise InputError(
                f"{record.place}: both {' and '.join(map(repr, found))} could be the {role}; "
                f"choose with {how_to_set(role, 'NAME')}"
            )
        if filled:
            return filled[0]
        empty = empty or found[0]
    if named and not empty:
        raise InputError(f"{record.place}: no column '{named}' among {', '.join(record.cells)}")
    return empty


@functools.lru_cache(maxsize=1 << 10)  # the rows of a file mostly have the same columns
def _among(names: tuple[str, ...], wanted: tuple[str, ...]) -> tuple[str, ...]:
    return (*(name for name in names if column_key(name) in wanted),)


def cell(record: Record, role: str, named: str | None, *usual: Sequence[str]) -> Any:
    """The value in the column that plays `role`, or None if the row has no such column."""
    name = column(record, role, named, *usual)
    return None if name is None else record.cells[name]


def text_of(record: Record, value: Any) -> str | None:
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{record.place}: expected text or a number, found {value!r:.60}")
    if value is None or (type(value) is float and math.isnan(value)):
        return None
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{record.place}: the text holds half of a Unicode surrogate pair")
    return text.replace("\r\n", "\n").strip() or None
