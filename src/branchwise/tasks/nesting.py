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
    elif reached:  # what lies beside a path's end, such as the options, belongs to the row too
        homes = [_at(cells, path.rpartition(".")[0]) for path in reached]
        ends, tops = ({path.split(".")[at] for path in reached} for at in (-1, 0))
        beside = {k: v for home in homes if isinstance(home, dict) for k, v in home.items()}
        cells = {k: v for k, v in cells.items() if column_key(k) not in tops - {*paths}}
        cells = {k: v for k, v in beside.items() if column_key(k) not in ends} | cells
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
