"""Stored outputs: written whole or not at all, versioned, fingerprinted and resumable."""

import hashlib
import json
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from branchwise.errors import InputError

Row = dict[str, Any]

TABLE_VERSION = 1


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, which becomes `path` only if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    remove(draft)
    try:
        yield draft
        if draft.is_dir():
            remove(path)
        draft.replace(path)
    finally:
        remove(draft)


def remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def json_line(row: Mapping[str, Any]) -> str:
    return json.dumps(row, default=str) + "\n"


def write_json(path: Path, value: Any) -> None:
    with atomic(path) as draft:
        draft.write_text(json.dumps(value, indent=2) + "\n", encoding="utf-8")


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with atomic(path) as draft, draft.open("w", encoding="utf-8") as file:
        file.writelines(map(json_line, rows))


def read_jsonl(path: Path) -> list[Row]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line != "\n"]


def check_version(found: Any, supported: int, path: Path) -> None:
    if found not in range(1, supported + 1):
        raise InputError(
            f"{path} has format version {found}, and this branchwise reads up to {supported}; "
            "upgrade branchwise"
        )


def read_versioned(path: Path, supported: int) -> Row:
    """A JSON object that this or an earlier release stored."""
    try:
        stored: Row = json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    check_version(stored.get("format_version"), supported, path)
    return stored


def fingerprint(*parts: Any) -> str:
    """A short hash of JSON values and of the contents of files and folders, given as Paths."""
    digest = hashlib.sha256()
    for part in parts:
        if not isinstance(part, Path):
            digest.update(json.dumps(part, sort_keys=True).encode())
            continue
        for file in sorted(part.rglob("*")) if part.is_dir() else [part]:
            if file.is_file() and file.suffix != ".pyc":
                digest.update(file.relative_to(part).as_posix().encode())
                with file.open("rb") as content:
                    digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:16]


class Journal:
    """The finished items of a long job, appended as they come, so that the job can resume.

    The first line names the job. A journal that another job left is started afresh, and a last
    line that a kill cut short is dropped. Only offsets stay in memory.
    """

    def __init__(self, path: Path, job: str) -> None:
        self.path = path
        self._offsets: dict[int, int] = {}
        header = json_line({"format_version": 1, "job": job}).encode()
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("a+b") as file:
            file.seek(0)
            if file.readline() != header:
                file.truncate(0)
                file.write(header)
                return
            end = len(header)
            for line in file:
                if not line.endswith(b"\n"):
                    break
                self._offsets[int(line.partition(b" ")[0])] = end
                end += len(line)
            file.truncate(end)

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def add(self, index: int, row: Mapping[str, Any]) -> None:
        with self.path.open("ab") as file:
            offset = file.seek(0, os.SEEK_END)
            file.write(f"{index} {json_line(row)}".encode())
        self._offsets[index] = offset

    def __iter__(self) -> Iterator[Row]:
        """The rows in the order of their indices."""
        with self.path.open("rb") as file:
            for index in sorted(self._offsets):
                file.seek(self._offsets[index])
                yield json.loads(file.readline().partition(b" ")[2])


def write_table(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """A Parquet table, with its format version in the schema's metadata."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    table = pa.Table.from_pylist(list(rows))
    with atomic(path) as draft:
        pq.write_table(table.replace_schema_metadata({"format_version": str(TABLE_VERSION)}), draft)


def load_table(path: Path) -> list[Row]:
    import pyarrow.parquet as pq

    table = pq.read_table(path)
    check_version(int((table.schema.metadata or {}).get(b"format_version", 0)), TABLE_VERSION, path)
    return list(table.to_pylist())
