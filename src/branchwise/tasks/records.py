"""Rows of JSON, CSV, Parquet and spreadsheet files, with every value as it was typed."""

import bz2
import csv
import functools
import gzip
import itertools
import json
import lzma
import re
import zlib
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self, TextIO

import numpy as np

from branchwise.errors import InputError

MAX_ROW_CHARS = 1_000_000
MAX_ROW_BYTES = 12 * MAX_ROW_CHARS  # as stored: one character may be two escapes of JSON
HEADER_WITHIN_LINES = 50
FLOAT32_DIGITS = 12  # a float that prints longer than this may be a float32 that was widened
ROW_KEYS = ("data", "examples", "samples", "rows", "items", "problems", "questions", "instances")
CHATS = ("messages", "conversation", "prompt")  # lists of objects that are a row's own
DELIMITERS = ",;\t|"
TEXTS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv")
SHEETS = (".xlsx", ".xlsm", ".xls", ".ods")
PACKED: dict[str, Callable[..., Any]] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}


class Record(NamedTuple):
    place: str  # the file and line, for messages
    cells: dict[str, Any]
    delimiter: str = ""  # of a CSV file


class TypedFloat(float):
    """A JSON number that prints as it was written: `1e3`, not `1000.0`."""

    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __str__(self) -> str:
        return self.text


@functools.lru_cache(maxsize=1 << 12)
def column_key(name: str) -> str:
    """Column names match in any letter case and padding."""
    return " ".join(name.replace("\ufeff", "").split()).casefold()


def suffixes_of(path: Path) -> tuple[str, str]:
    """That of its kind, and that of its compression or "", in lower case."""
    packing = path.suffix.lower() if path.suffix.lower() in PACKED else ""
    return (path.with_suffix("") if packing else path).suffix.lower(), packing


def read_table(
    path: Path, known_columns: Collection[str], longest: int = MAX_ROW_CHARS
) -> Iterator[Record]:
    """The non-empty rows of a file. A header is the line that names `known_columns`.

    `longest` is the limit on a row of JSON Lines.
    """
    kind, packing = suffixes_of(path)
    if kind not in (TEXTS if packing else (*TEXTS, *SHEETS, ".parquet")):
        raise InputError(
            f"{path}: expected a .jsonl, .json, .csv, .tsv, .parquet, .xlsx or .ods file; "
            f"the first four may be packed as {', '.join(PACKED)}"
        )
    try:
        if kind not in TEXTS:
            yield from _parquet(path) if kind == ".parquet" else _sheet(path, known_columns)
            return
        with PACKED.get(packing, open)(path, "rt", encoding="utf-8-sig") as file:
            if kind in (".csv", ".tsv"):
                yield from _delimited(path, _lines(path, file), known_columns)
            elif kind == ".json":
                yield from _json(path, file, known_columns)
            else:
                yield from _json_lines(path, _lines(path, file, longest))
    except (EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: cannot be unpacked: {error}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or error}") from None


def _too_long(place: str, longest: int = MAX_ROW_CHARS) -> InputError:
    return InputError(f"{place}: longer than {longest:,} characters")


def _lines(path: Path, file: TextIO, longest: int = MAX_ROW_CHARS) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(longest + 1), ""), 1):
        if len(line) > longest:
            raise _too_long(f"{path}, line {number}", longest)
        yield line


def numbered(source: object, rows: Iterable[Any]) -> Iterator[Record]:
    """Records from rows that are already parsed, and have no line numbers."""
    for number, row in enumerate(rows, 1):
        place = f"{source}, row {number}"
        if len(str(row)) > MAX_ROW_CHARS:
            raise _too_long(place)
        yield from _record(place, row)


def record_of(place: str, row: Any) -> Record:
    """Of a row that was given in Python."""
    cells = {k: _as_typed(v) for k, v in row.items()} if isinstance(row, Mapping) else row
    if (record := next(_record(place, cells), None)) is None:
        raise InputError(f"{place} is empty")
    return record


def _as_typed(cell: Any) -> Any:
    """pandas and `datasets` widen a float32 without saying so. Its long digits give it away."""
    is_long = type(cell) is float and not cell.is_integer() and len(str(cell)) > FLOAT32_DIGITS
    return float(str(np.float32(cell))) if is_long and float(np.float32(cell)) == cell else cell


def _record(place: str, row: Any) -> Iterator[Record]:
    if not isinstance(row, dict):
        raise InputError(f"{place}: expected an object with named fields, found {row!r:.60}")
    if any(cell is not None and str(cell).strip() for cell in row.values()):
        yield Record(place, row)


def arrow_rows(table: Any) -> list[dict[str, Any]]:
    """A float32 becomes the number that was typed: 2.7, and not 2.700000047683716."""
    rows: list[dict[str, Any]] = table.to_pylist()
    for name in (field.name for field in table.schema if field.type == "float32"):
        for row in rows:
            row[name] = _as_typed(row[name])
    return rows


def _parquet(path: Path) -> Iterator[Record]:
    import pyarrow as pa
    import pyarrow.parquet as pq

    def rows(file: Any) -> Iterator[Any]:
        """A few bytes may unpack to a huge cell, so sizes are checked before anything is built."""
        before = 0
        for number in range(file.num_row_groups):
            group = file.metadata.row_group(number)
            if group.total_byte_size > max(group.num_rows, 1) * MAX_ROW_BYTES:
                raise _too_long(f"{path}, one of rows {before + 1} to {before + group.num_rows}")
            for batch in file.iter_batches(64, [number]):
                for row in range(len(batch)) if batch.nbytes > MAX_ROW_BYTES else ():
                    if batch.slice(row, 1).nbytes > MAX_ROW_BYTES:
                        raise _too_long(f"{path}, row {before + row + 1}")
                before += len(batch)
                yield from arrow_rows(batch)

    try:
        yield from numbered(path, rows(pq.ParquetFile(path)))
    except pa.ArrowInvalid as error:
        raise InputError(f"{path}: not a Parquet file: {error}") from None


def _sheet(path: Path, known: Collection[str]) -> Iterator[Record]:
    """The one sheet of a workbook that has a header."""
    from python_calamine import CalamineError, CalamineWorkbook

    def shown(row: list[Any]) -> int:
        return len({column_key(str(cell)) for cell in row} & {*known})

    try:
        book = CalamineWorkbook.from_path(path)
        sheets = {n: book.get_sheet_by_name(n).to_python(False) for n in book.sheet_names}
    except CalamineError as error:
        raise InputError(f"{path}: not a spreadsheet: {error}") from None
    headed = {n: rows for n, rows in sheets.items() if any(map(shown, rows[:HEADER_WITHIN_LINES]))}
    if not headed:
        raise _no_header(path, known, "")
    if len(headed) > 1:
        raise InputError(f"{path}: the sheets {', '.join(headed)} all have problems; keep one")
    (rows,) = headed.values()
    top = rows.index(max(rows[:HEADER_WITHIN_LINES], key=shown))
    header = _header(f"{path}, row {top + 1}", [*map(str, rows[top])])
    for number, row in enumerate(rows[top + 1 :], top + 2):
        # A sheet keeps every number as a float, and shows 15 digits of it.
        cells = (TypedFloat(f"{cell:.15g}") if type(cell) is float else cell for cell in row)
        named = {name: cell for name, cell in zip(header, cells, strict=True) if name}
        yield from _record(f"{path}, row {number}", named)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(row := dict(pairs)) < len(pairs):
        raise ValueError(f"a key appears twice among {[key for key, _ in pairs]!r:.100}")
    return row


_JSON = json.JSONDecoder(parse_float=TypedFloat, object_pairs_hook=_without_repeats)
_SPACE = re.compile(r"\s*")


def _parse_json(text: str, path: Path, first_line: int) -> Any:
    try:
        return _JSON.decode(text)
    except json.JSONDecodeError as error:
        place = f"{path}, line {first_line + error.lineno - 1}"
        raise InputError(f"{place}: not valid JSON: {error.msg} at column {error.colno}") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}, line {first_line}: {error}") from None


def _json_lines(path: Path, lines: Iterable[str]) -> Iterator[Record]:
    for number, line in enumerate(lines, 1):
        if line := line.strip():
            yield from _record(f"{path}, line {number}", _parse_json(line, path, number))


def _json(path: Path, file: TextIO, known: Collection[str]) -> Iterator[Record]:
    start = file.read(MAX_ROW_BYTES)
    try:
        content = _parse_json(start, path, 1)
    except InputError as error:
        # pandas and `datasets` both write JSON Lines under the name .json.
        if getattr(error.__cause__, "msg", None) == "Extra data":
            file.seek(0)
            yield from _json_lines(path, _lines(path, file))
        elif len(start) == MAX_ROW_BYTES and _is_only_cut(error.__cause__):
            yield from numbered(path, _long_list(path, start, file))
        else:
            raise
        return
    if file.read(MAX_ROW_BYTES).strip():
        raise InputError(f"{path}: not valid JSON: more follows its end")
    rows = _unwrapped(path, content, known) if isinstance(content, dict) else content
    yield from numbered(path, rows if isinstance(rows, list) else [rows])


def _unwrapped(path: Path, content: dict[str, Any], known: Collection[str]) -> list[Any]:
    """The rows that a file's one object lists, or else that object as the only row."""
    lists = [k for k, v in content.items() if isinstance(v, list) and v and isinstance(v[0], dict)]
    names = {column_key(key) for key in content if key not in lists or key.startswith(CHATS)}
    if isinstance(content.get("data"), list):
        lists = ["data"]
    elif names & {*known, "input"} - {"id"} or any(name.startswith(CHATS) for name in names):
        return [content]
    lists = ["samples"] if "samples" in lists and "eval" in content else lists  # Inspect's log
    if len(lists) > 1:
        raise InputError(f"{path}: both {' and '.join(lists)} could be the rows; keep one")
    return content[lists[0]] if lists else [content]


def _is_only_cut(error: BaseException | None) -> bool:
    """Whether nothing is wrong with a JSON text but that it ends too soon."""
    if not isinstance(error, json.JSONDecodeError):
        return False
    return error.msg.startswith("Unterminated") or len(error.doc) - error.pos <= len("-Infinity")


def _long_list(path: Path, text: str, file: TextIO) -> Iterator[Any]:
    """The rows of a JSON file that goes on after `text`, with only a part of it in memory."""
    opening = _up_to_rows(path, text)
    place = len(opening)
    for number in itertools.count(1):
        if len(text) - place < MAX_ROW_BYTES and (more := file.read(2 * MAX_ROW_BYTES)):
            text, place = text[place:] + more, 0
        try:
            row, place = _JSON.raw_decode(text, _after_space(text, place))
        except (ValueError, RecursionError) as error:
            cause = f"not valid JSON ({getattr(error, 'msg', error)}), or"
            raise InputError(
                f"{path}, row {number}: {cause} longer than {MAX_ROW_CHARS:,} characters"
            ) from None
        yield row
        place = _after_space(text, place) + 1
        if text[place - 1 : place] != ",":
            break
    try:
        _JSON.decode(opening + text[place - 1 :] + file.read(MAX_ROW_BYTES))
    except ValueError:
        raise InputError(f"{path}: not valid JSON after row {number}") from None


def _up_to_rows(path: Path, text: str) -> str:
    """The text that opens the file's list, or the list that its object has under a usual key."""
    openings = re.finditer(rf'\A\s*\[|"(?:{"|".join(ROW_KEYS)})"\s*:\s*\[', text)
    for found in itertools.islice(openings, 8):
        with suppress(ValueError, RecursionError):
            _JSON.decode(text[: found.end()] + ("]}" if '"' in found[0] else "]"))
            return text[: found.end()]
    raise _too_long(f"{path}, row 1")


def _after_space(text: str, place: int) -> int:
    return found.end() if (found := _SPACE.match(text, place)) else place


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
            header = _header(place, cells)
        elif "".join(cells).strip() and [*map(column_key, cells)] != [*map(column_key, header)]:
            yield Record(place, _named_cells(place, header, cells, delimiter), delimiter)


def _header(place: str, cells: list[str]) -> list[str]:
    names = Counter(column_key(name) for name in cells if name.strip())
    if repeated := [name for name, count in names.items() if count > 1]:
        raise InputError(f"{place}: the column '{repeated[0]}' appears twice")
    return [name.strip() for name in cells]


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
    delimiters = "\t" + DELIMITERS if suffixes_of(path)[0] == ".tsv" else DELIMITERS

    def columns_shown(choice: tuple[int, str]) -> int:
        cells = next(csv.reader([lines[choice[0]]], delimiter=choice[1], skipinitialspace=True))
        return len({*map(column_key, cells)} & {*known})

    best = max(itertools.product(range(len(lines)), delimiters), key=columns_shown, default=None)
    if best is None or not columns_shown(best):
        first = next((line.strip() for line in lines if line.strip()), "")
        raise _no_header(path, known, f" (the file starts {first!r:.80})")
    return best


def _no_header(path: Path, known: Collection[str], seen: str) -> InputError:
    return InputError(
        f"{path}: no header with any of the columns {', '.join(known)} in the first "
        f"{HEADER_WITHIN_LINES} lines{seen}. If the header is missing, add a first line that names "
        "the columns; if its names are others, add --column question=NAME --column answer=NAME"
    )
