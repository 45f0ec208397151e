"""A server's log: a file of samples for each day, and one of the feedback on them."""

import datetime
import json
import mmap
import os
import re
import secrets
import threading
import time
from collections.abc import Sequence
from pathlib import Path

from branchwise.errors import InputError, writing
from branchwise.files import Row, json_line

FORMAT_VERSION = 1
FEEDBACK = "feedback.jsonl"
_ID = re.compile(r"[a-z]+[-_]([0-9a-f]{8})[0-9a-f]{24}")


def new_id(prefix: str) -> str:
    """It holds the time, and so tells which day's file has it."""
    return f"{prefix}{int(time.time()):08x}{secrets.token_hex(12)}"


def files_in(folder: Path, with_samples: bool) -> list[Path]:
    files = [*sorted(folder.glob("samples-*.jsonl")) * with_samples, *folder.glob(FEEDBACK)]
    return [file for file in files if file.stat().st_size]


class Log:
    """Only its owner can read it, as it holds what users have asked."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.Lock()
        try:
            folder.mkdir(0o700, parents=True, exist_ok=True)
            if not any(folder.iterdir()):
                (folder / ".gitignore").write_text("*\n")
            self._append(folder / FEEDBACK, [])
        except OSError as error:
            raise InputError(f"--log {folder}: {error.strerror}") from None

    def keep(self, id: str, samples: Sequence[Row]) -> None:
        stamp = {"format_version": FORMAT_VERSION, "time": _now()}
        rows = [{"id": id, "choice": n} | stamp | one for n, one in enumerate(samples)]
        self._append(self._file_of(id), rows)

    def find(self, id: str, choice: int) -> Row | None:
        if not _ID.fullmatch(id) or not (path := self._file_of(id)).is_file():
            return None
        # Inside a text, these quotation marks would be escaped.
        opening = f'{{"id": "{id}", "choice": {choice},'.encode()
        with self._lock, path.open("rb") as file:
            if not path.stat().st_size:
                return None
            with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
                if (start := content.rfind(opening)) < 0:
                    return None
            file.seek(start)
            return dict(json.loads(file.readline()))

    def judge(self, sample: Row, correct: bool | None, gold: str | None) -> None:
        row = sample | {"correct": correct, "gold": gold, "time": _now()}
        self._append(self._folder / FEEDBACK, [row])

    def _file_of(self, id: str) -> Path:
        began = datetime.datetime.fromtimestamp(int(id[-32:-24], 16), datetime.UTC)
        return self._folder / f"samples-{began:%Y-%m-%d}.jsonl"

    def _append(self, path: Path, rows: Sequence[Row]) -> None:
        """Whole lines or nothing, even on a full disk."""
        content = "".join(map(json_line, rows)).encode()
        with self._lock, writing(path), open(path, "ab", 0, opener=_private) as file:
            end = file.tell()
            try:
                while content:
                    content = content[file.write(content) :]
            except OSError:
                file.truncate(end)
                raise


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _now() -> str:
    return datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
