"""Stored outputs: written whole or not at all, versioned and fingerprinted."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from branchwise.errors import InputError
from branchwise.shards import training_rank

Row = dict[str, Any]

TABLE_VERSION = 1


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, which becomes `path` only if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The processes of one training all run its stage's code, and only the first one's work stays.
    draft = path.with_name(f".{path.name}{training_rank() or ''}.draft")
    remove(draft)
    try:
        yield draft
        if training_rank():
            return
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


def write_bytes(path: Path, content: bytes) -> None:
    with atomic(path) as draft:
        draft.write_bytes(content)


def write_text(path: Path, text: str) -> None:
    write_bytes(path, text.encode())


def write_json(path: Path, value: Any) -> None:
    write_text(path, json.dumps(value, indent=2) + "\n")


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
    """A short hash of JSON values, of settings, and of the files and folders given as Paths."""
    digest = hashlib.sha256()
    for part in parts:
        if not isinstance(part, Path):
            digest.update(json.dumps(part, sort_keys=True, default=dict).encode())
            continue
        for file in sorted(part.rglob("*")) if part.is_dir() else [part]:
            if file.is_file() and file.suffix != ".pyc" and file.name != ".gitignore":
                digest.update(file.relative_to(part).as_posix().encode())
                with file.open("rb") as content:
                    digest.update(hashlib.file_digest(content, "sha256").digest())
    return digest.hexdigest()[:16]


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
