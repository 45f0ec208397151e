"""Rows of JSON Lines, JSON, CSV, TSV and Parquet files, with every value as it was typed."""

import csv
import itertools
import json
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple, Self, TextIO

from branchwise.errors import InputError

MAX_ROW_CHARS = 1_000_000
HEADER_WITHIN_LINES = 50
DELIMITERS = ",;\t|"


class Record(NamedTuple):
    place: str  # the file and line, for messages
    cells: dict[str, Any]


class TypedFloat(float):
    """A JSON number that prints as it was written: `1e3`, not `1000.0`."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


def column_key(name: str) -> str:
    """Column names match in any letter case and padding."""
    return " ".join(name.replace("\ufeff", "").split()).casefold()


def read_table(path: Path, known_columns: Collection[str]) -> Iterator[Record]:
    """The non-empty rows of a file. A CSV's header is the line that names `known_columns`."""
    kind = path.suffix.lower()
    if kind not in (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet"):
        raise InputError(f"{path}: expected a .jsonl, .json, .csv, .tsv or .parquet file")
    try:
        if kind == ".parquet":
            yield from _parquet(path)
            return
        with path.open(encoding="utf-8-sig") as file:
            if kind in (".csv", ".tsv"):
                yield from _delimited(path, _lines(path, file), known_columns)
            elif kind == ".json":
                yield from _json(path, file)
            else:
                yield from _json_lines(path, _lines(path, file))
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def _lines(path: Path, file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_ROW_CHARS + 1), ""), 1):
        if len(line) > MAX_ROW_CHARS:
            raise InputError(f"{path}, line {number}: longer than {MAX_ROW_CHARS:,} characters")
        yield line


def numbered(source: object, rows: Iterable[Any]) -> Iterator[Record]:
    """Records from rows that are already parsed, and have no line numbers."""
    for number, row in enumerate(rows, 1):
        place = f"{source}, row {number}"
        if len(str(row)) > MAX_ROW_CHARS:
            raise InputError(f"{place}: longer than {MAX_ROW_CHARS:,} characters")
        yield from _record(place, row)


def _record(place: str, row: Any) -> Iterator[Record]:
    if not isinstance(row, dict):
        raise InputError(f"{place}: expected an object with named fields, found {row!r:.60}")
    if any(cell is not None and str(cell).strip() for cell in row.values()):
        yield Record(place, row)


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        batches = pq.ParquetFile(path).iter_batches(1024)
        yield from numbered(path, (row for batch in batches for row in batch.to_pylist()))
    except pa.ArrowInvalid as error:
        raise InputError(f"{path}: not a Parquet file: {error}") from None


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    def without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(row := dict(pairs)) < len(pairs):
            raise ValueError(f"a key appears twice among {[key for key, _ in pairs]!r:.100}")
        return row

    try:
        return json.loads(text, parse_float=TypedFloat, object_pairs_hook=without_repeats)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}"
        raise InputError(f"{place}: not valid JSON: {error.msg} at column {error.colno}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {first_line}: {error}") from None


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line := line.strip():
            yield from _record(f"{path}, line {number}", _parse_json(line, path, number))


def _json(path: Path, file: TextIO) -> Iterator[Record]:
    try:
        content = _parse_json(file.read(), path, 1)
    except InputError as error:
        # pandas and `datasets` both write JSON Lines under the name .json.
        if getattr(error.__cause__, "msg", None) != "Extra data":
            raise
        file.seek(0)
        yield from _json_lines(path, _lines(path, file))
        return
    if isinstance(content, dict) and isinstance(content.get("data"), list):
        content = content["data"]
    yield from numbered(path, content if isinstance(content, list) else [content])


def _delimited(path: Path, lines: Iterator[str], known: Collection[str]) -> Iterator[Record]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARS))
    opening = list(itertools.islice(lines, HEADER_WITHIN_LINES))
    skipped, delimiter = _find_header(path, opening, known)
    reader = csv.reader(
        itertools.chain(opening[skipped:], lines),
        delimiter=delimiter,
        skipinitialspace=True,
        strict=True,
    )
    header: list[str] = []
    while True:
        place = f"{path}, line {skipped + reader.line_num + 1}"
        try:
            cells = next(reader, None)
        except csv.Error as error:
            raise InputError(f"{place}: {error}; check this row's quotes") from None
        if cells is None:
            return
        if not header:
            header = [name.strip() for name in cells]
            names = [column_key(name) for name in header if name]
            if repeated := [name for name in names if names.count(name) > 1]:
                raise InputError(f"{place}: the column '{repeated[0]}' appears twice")
        elif "".join(cells).strip() and [*map(column_key, cells)] != [*map(column_key, header)]:
            yield Record(place, _named_cells(place, header, cells, delimiter))


def _named_cells(place: str, header: list[str], cells: list[str], delimiter: str) -> dict[str, str]:
    width = max(position for position, name in enumerate(header, 1) if name)
    if len(cells) < width or "".join(cells[width:]).strip():
        raise InputError(
            f"{place}: {len(cells)} cells under a header of {width}; "
            f"give every column a cell, and quote text that contains {delimiter!r}"
        )
    return {name: cell for name, cell in zip(header, cells, strict=False) if name}


def _find_header(path: Path, lines: list[str], known: Collection[str]) -> tuple[int, str]:
    """The line and the delimiter that show most known columns; the earliest on a tie."""
    delimiters = "\t" + DELIMITERS if path.suffix.lower() == ".tsv" else DELIMITERS

    def columns_shown(choice: tuple[int, str]) -> int:
        cells = next(csv.reader([lines[choice[0]]], delimiter=choice[1], skipinitialspace=True))
        return len({*map(column_key, cells)} & {*known})

    best = max(itertools.product(range(len(lines)), delimiters), key=columns_shown, default=None)
    if best is None or not columns_shown(best):
        first = next((line.strip() for line in lines if line.strip()), "")
        raise InputError(
            f"{path}: no header with any of the columns {', '.join(known)} in the first "
            f"{HEADER_WITHIN_LINES} lines; the file starts {first!r:.80}"
        )
    return best
