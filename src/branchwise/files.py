"""Stored outputs: written whole or not at all, versioned and fingerprinted."""

import hashlib
import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from branchwise.errors import InputError, writing
from branchwise.runtime.shards import training_rank

Row = dict[str, Any]

LEAST_MEMOISED_BYTES = 8 << 20  # of a file whose hash is worth remembering
PINNED = "pinned-"  # begins the name of a link to weights on the Hub


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a place to write a file or folder, which becomes `path` only if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    # The processes of one training all run its stage's code, and only the first one's work stays.
    draft = path.with_name(f".{path.name}{training_rank() or ''}.draft")
    remove(draft)
    try:
        with writing(path):
            yield draft
        if training_rank():
            return
        _follow_umask(draft)
        if draft.is_dir():
            remove(path)
        draft.replace(path)
    finally:
        remove(draft)


def _follow_umask(draft: Path) -> None:
    """safetensors writes files that only their owner can read. Its folder shows what is wanted."""
    if draft.is_dir():
        for file in draft.rglob("*.safetensors"):
            if not file.is_symlink():
                file.chmod(draft.stat().st_mode & 0o666)


def check_empty(folder: Path) -> None:
    if folder.is_file() or any(folder.glob("*")):
        raise InputError(f"{folder} is not empty; choose another folder")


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
        try:
            return [json.loads(line) for line in file if line != "\n"]
        except ValueError as error:
            raise InputError(f"{path} is damaged: {error}") from None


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
    check_version(stored.get("format_version") if type(stored) is dict else None, supported, path)
    return stored


def fingerprint(*parts: Any, memo: Path | None = None) -> str:
    """A short hash of JSON values, of settings, and of the files and folders given as Paths.

    `memo` is a folder in which the hashes of large files are kept, until those files change.
    """
    digest = hashlib.sha256()
    for part in parts:
        if not isinstance(part, Path):
            digest.update(json.dumps(part, sort_keys=True, default=dict).encode())
            continue
        for file in sorted(part.rglob("*")) if part.is_dir() else [part]:
            if is_content(file):
                digest.update(file.relative_to(part).as_posix().encode())
                digest.update(_file_hash(file, memo))
    return digest.hexdigest()[:16]


def is_content(file: Path) -> bool:
    """A link to pinned weights is not, as the index beside it says which they are."""
    is_link = file.name.startswith(PINNED) and file.is_symlink()
    return file.is_file() and not (is_link or file.suffix == ".pyc" or file.name == ".gitignore")


def _file_hash(file: Path, memo: Path | None) -> bytes:
    stat = file.stat()
    known = memo and memo / f"{stat.st_ino}-{stat.st_size}-{stat.st_mtime_ns}-{stat.st_ctime_ns}"
    if known and known.is_file() and len(found := known.read_bytes()) == 32:
        return found
    with file.open("rb") as content:
        found = hashlib.file_digest(content, "sha256").digest()
    if known and stat.st_size >= LEAST_MEMOISED_BYTES:
        known.parent.mkdir(parents=True, exist_ok=True)
        known.write_bytes(found)
    return found
