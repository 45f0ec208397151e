"""Parquet tables, written and read a few rows at a time, so that their size costs no memory."""

import json
import sys
import tempfile
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, overload

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from branchwise.errors import InputError
from branchwise.files import Row, atomic, check_version

TABLE_VERSION = 2  # which added `continues`. A table without it is still written as version 1.
CONTINUES = b"continues"  # in a table's metadata: the hash of the table whose rows come before
DRAWN = b"drawn"  # there too: what sampled its rows, and how
BYTES_A_GROUP = 4 << 20  # roughly, of the rows that are written and read together
ROWS_READ_AT_ONCE = 64

_INTEGERS, _FLOATS = pa.list_(pa.int32()), pa.list_(pa.float64())
COLUMNS = {
    **dict.fromkeys(["id", "question", "split", "solution", "answer", "a", "b"], pa.string()),
    **dict.fromkeys(["checkpoint", "round"], pa.int32()),
    **dict.fromkeys(["label", "reward", "delta"], pa.float64()),
    **dict.fromkeys(["tokens", "step_ends", "draws"], _INTEGERS),
    **dict.fromkeys(["logprobs", "step_labels"], _FLOATS),
    "finished": pa.bool_(),
}


def write_table(
    path: Path,
    rows: Iterable[Mapping[str, Any]],
    schema: pa.Schema | None = None,
    continues: str | None = None,
    drawn: Row | None = None,
) -> None:
    """Without a `schema`, the columns are the first row's, with the types in `COLUMNS`."""
    metadata = {b"format_version": str(TABLE_VERSION if continues else 1)}
    metadata |= {CONTINUES: continues} if continues else {}
    metadata |= {DRAWN: json.dumps(drawn)} if drawn else {}
    groups = _groups(rows)
    group = next(groups, [])
    if schema is None:
        names = group[0] if group else ()
        schema = pa.schema({n: COLUMNS.get(n) or pa.array(r[n] for r in group).type for n in names})
    schema = schema.with_metadata(metadata)
    with atomic(path) as draft, pq.ParquetWriter(draft, schema) as writer:
        while group:
            if stray := {name for row in group for name in row}.difference(schema.names):
                raise ValueError(f"{path} has no column for {min(stray)}")
            writer.write_table(pa.Table.from_pylist(group, schema))
            group = next(groups, [])


def _groups(rows: Iterable[Mapping[str, Any]]) -> Iterator[list[Mapping[str, Any]]]:
    group, size = [], 0
    for row in rows:
        group.append(row)
        size += sum(map(sys.getsizeof, row.values()))
        if size >= BYTES_A_GROUP:
            yield group
            group, size = [], 0
    if group:
        yield group


def open_table(path: Path) -> pq.ParquetFile:
    try:
        file = pq.ParquetFile(path, pre_buffer=False, buffer_size=1 << 20)
    except pa.ArrowInvalid as error:
        raise InputError(f"{path} is damaged: {error}") from None
    if not (version := (file.schema_arrow.metadata or {}).get(b"format_version")):
        raise InputError(f"{path} has no format version, and so was not written by branchwise")
    check_version(int(version), TABLE_VERSION, path)
    return file


def batches_of(path: Path, columns: Iterable[str] | None = None) -> Iterator[pa.RecordBatch]:
    """With those of the `columns` that the table has."""
    with open_table(path) as file:
        names = file.schema_arrow.names
        wanted = names if columns is None else [name for name in columns if name in names]
        try:
            for group in range(file.num_row_groups):
                yield from file.iter_batches(ROWS_READ_AT_ONCE, [group], wanted, use_threads=False)
        except (pa.ArrowInvalid, OSError) as error:
            raise InputError(f"{path} is damaged: {error}") from None


def rows_of(path: Path, columns: Iterable[str] | None = None) -> Iterator[Row]:
    return (row for batch in batches_of(path, columns) for row in batch.to_pylist())


class Table(Collection[Row]):
    """A table's rows, read from the file each time that they are gone through."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def __len__(self) -> int:
        with open_table(self.path) as file:
            return int(file.metadata.num_rows)

    def __iter__(self) -> Iterator[Row]:
        return rows_of(self.path)

    def __contains__(self, row: object) -> bool:
        return any(row == own for own in self)


def load_table(path: Path) -> list[Row]:
    """For small tables."""
    return [*rows_of(path)]


class MappedRows(Sequence[Row]):
    """Rollouts in any order. Their lists of numbers lie in temporary files, mapped into memory."""

    SCALARS = ("question", "split", "checkpoint", "round", "finished", "label")
    LISTS = {"tokens": np.int32, "step_ends": np.int32, "step_labels": np.float64}

    def __init__(self, paths: Sequence[Path], scratch: Path | None = None) -> None:
        """`scratch` is the folder for those files, which have no name and go with this object."""
        self._scalars: dict[str, list[Any]] = {name: [] for name in self.SCALARS}
        distinct: dict[Any, Any] = {}  # so that a question's text is held once
        files = {name: tempfile.TemporaryFile(dir=scratch) for name in self.LISTS}  # noqa: SIM115
        lengths = {name: [np.zeros(1, np.int64)] for name in self.LISTS}
        for batch in (b for path in paths for b in batches_of(path, [*self.SCALARS, *self.LISTS])):
            for name, values in self._scalars.items():
                own = batch[name].to_pylist() if name in batch.schema.names else [None] * len(batch)
                values += [distinct.setdefault((name, value), value) for value in own]
            for name in self.LISTS.keys() & batch.schema.names:
                files[name].write(np.asarray(batch[name].flatten(), self.LISTS[name]).tobytes())
                lengths[name].append(np.asarray(batch[name].value_lengths()))
        self._lists = {}
        for name, file in files.items():
            with file:
                if file.tell():
                    file.flush()
                    offsets = np.concatenate(lengths[name]).cumsum()
                    self._lists[name] = np.memmap(file, self.LISTS[name], "r"), offsets

    def __len__(self) -> int:
        return len(self._scalars["question"])

    def __getitem__(self, index: Any) -> Any:
        row = self._scalars_of(index)
        for name, (values, offsets) in self._lists.items():
            row[name] = values[offsets[index] : offsets[index + 1]].tolist()
        return row

    def outline(self, index: int) -> Row:
        offsets = self._lists["tokens"][1]
        return self._scalars_of(index) | {"length": int(offsets[index + 1] - offsets[index])}

    def _scalars_of(self, index: int) -> Row:
        return {name: own[index] for name, own in self._scalars.items() if own[index] is not None}


class Picked(Sequence[Row]):
    """Some of the rows, each read only when it is asked for."""

    def __init__(self, rows: Sequence[Row], indices: Iterable[int]) -> None:
        self.rows, self.indices = rows, np.fromiter(indices, np.int64)

    def __len__(self) -> int:
        return len(self.indices)

    @overload
    def __getitem__(self, index: int) -> Row: ...
    @overload
    def __getitem__(self, index: slice) -> list[Row]: ...
    def __getitem__(self, index: int | slice) -> Row | list[Row]:
        if isinstance(index, slice):
            return [self.rows[at] for at in self.indices[index]]
        return self.rows[int(self.indices[index])]


def outline(rows: Sequence[Row], index: int) -> Row:
    """A rollout with its `length`, and perhaps without the tokens, which then stay on disk."""
    if isinstance(rows, Picked):
        return outline(rows.rows, rows.indices[index])
    if isinstance(rows, MappedRows):
        return rows.outline(index)
    return rows[index] | {"length": len(rows[index].get("tokens", ()))}


def outlines(rows: Sequence[Row]) -> Iterator[Row]:
    return (outline(rows, index) for index in range(len(rows)))


def having(rows: Sequence[Row], column: str, value: Any) -> Picked:
    return Picked(rows, (at for at, row in enumerate(outlines(rows)) if row.get(column) == value))
