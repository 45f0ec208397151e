"""Rows with objects inside them, such as the logs of lm-eval, made flat."""

from collections.abc import Collection, Iterable, Iterator
from typing import Any

from branchwise.tasks.records import Record, column_key

DOCUMENT = "doc"  # under which lm-eval keeps the data set's own row
_ABSENT = object()


def flattened(record: Record, paths: Collection[str]) -> Record:
    """With a cell for each path such as `doc.question`, and those of lm-eval's document."""
    cells = record.cells
    reached = {path: _at(cells, path) for path in paths if "." in path}
    reached = {path: value for path, value in reached.items() if value is not _ABSENT}
    if isinstance(cells.get(DOCUMENT), dict) and "doc_id" in cells:
        harness = (DOCUMENT, "arguments", "filtered_resps")
        cells = cells[DOCUMENT] | {k: v for k, v in cells.items() if k not in harness}
    elif reached:  # or `question` would be a second candidate beside `question.stem`
        parents = {path.partition(".")[0] for path in reached} - {*paths}
        cells = {name: value for name, value in cells.items() if column_key(name) not in parents}
    return record._replace(cells=cells | reached)


def _at(value: Any, path: str) -> Any:
    for key in path.split("."):
        if isinstance(value, dict):
            value = next((own for name, own in value.items() if column_key(name) == key), _ABSENT)
        elif isinstance(value, list) and key.removeprefix("-").isdecimal():
            value = value[int(key)] if -len(value) <= int(key) < len(value) else _ABSENT
        else:
            return _ABSENT
    return value


def once_each(records: Iterable[Record]) -> Iterator[Record]:
    """lm-eval logs every reply once for each of its filters. Only the first filter's count."""
    first = None
    for record in records:
        if record.cells.keys() >= {"doc_id", "filter", "resps"}:
            first = first or record.cells["filter"]
            if record.cells["filter"] != first:
                continue
        yield record
