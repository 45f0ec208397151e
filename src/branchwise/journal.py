"""The finished items of a long job, appended as they come, so that the job can resume."""

import fcntl
import glob
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Self

from branchwise.errors import InputError, writing
from branchwise.files import Row, fingerprint, json_line
from branchwise.progress import notice, progress
from branchwise.runtime.shards import ShardDone, current_shard

SHARD_MARK = ".shard-"
PARTIAL = ".partial"  # of the journal beside an output that the user named


class Journal:
    """The first line names the job. What another job left unfinished is set aside, and a line
    that a kill or a power cut has damaged is done again. Only offsets stay in memory.

    A shard writes to a file of its own, which the stage proper takes over.
    """

    def __init__(self, path: Path, job: str | None = None) -> None:
        """Without a `job`, the folder stands for it."""
        self._header = _header(job)
        self._any_job = job is None
        self._shard = current_shard()
        self._elsewhere: set[int] = set()
        path.parent.mkdir(parents=True, exist_ok=True)
        if self._shard:
            self._elsewhere = {index for index, *_ in self._lines(path)}
            path = path.with_name(f"{path.name}{SHARD_MARK}{self._shard.number}")
        self.path = path
        self._offsets: dict[int, int] = {}
        end = 0
        for index, offset, line in self._lines(path):
            self._offsets[index], end = offset, offset + len(line)
        if self._offsets:
            os.truncate(path, end)
        else:
            if not self._any_job:
                _set_aside(path, self._header)
            with writing(path):
                path.write_bytes(self._header)
        for part in sorted(path.parent.glob(f"{glob.escape(path.name)}{SHARD_MARK}*")):
            for index, _, line in self._lines(part):
                if index not in self:
                    self._append(index, line)
            part.unlink()

    def _lines(self, path: Path) -> Iterator[tuple[int, int, bytes]]:
        """The sound lines of this job in a file, each with its index and its offset."""
        if not path.exists():
            return
        with path.open("rb") as file:
            if file.readline() not in (self._header, _header(None)) and not self._any_job:
                return
            offset = file.tell()
            for line in file:
                index, _, row = line.partition(b" ")
                with suppress(ValueError):
                    if line.endswith(b"\n") and isinstance(json.loads(row), dict):
                        yield int(index), offset, line
                offset += len(line)

    def __contains__(self, index: int) -> bool:
        return index in self._offsets

    def __len__(self) -> int:
        return len(self._offsets)

    def todo(self, count: int) -> list[int]:
        """Which of `count` items are left for this process."""
        number, total, _ = self._shard or (0, 1, 1)
        done = self._offsets.keys() | self._elsewhere
        return [index for index in range(number, count, total) if index not in done]

    def fill(
        self, count: int, label: str, work: Callable[[list[int]], Iterable[tuple[int, Row]]]
    ) -> Self:
        """Has `work` do the items that are left. It yields their positions among those."""
        if todo := self.todo(count):
            with progress(label, len(self) + len(todo), len(self)) as advance:
                for position, row in work(todo):
                    self.add(todo[position], row)
                    advance()
        return self

    def add(self, index: int, row: Mapping[str, Any]) -> None:
        self._append(index, f"{index} {json_line(row)}".encode())

    def forget(self, indices: Iterable[int]) -> None:
        """So that the next attempt does these items again."""
        with self.path.open("r+b") as file:
            for index in indices:
                file.seek(self._offsets.pop(index))
                file.write(b"#")  # in place of its index

    def items(self) -> Iterator[tuple[int, Row]]:
        return zip(sorted(self._offsets), self, strict=True)

    def _append(self, index: int, line: bytes) -> None:
        with writing(self.path), self.path.open("ab") as file:
            offset = file.seek(0, os.SEEK_END)
            file.write(line)
        self._offsets[index] = offset

    def __getitem__(self, index: int) -> Row:
        with self.path.open("rb") as file:
            file.seek(self._offsets[index])
            row: Row = json.loads(file.readline().partition(b" ")[2])
        return row

    def __iter__(self) -> Iterator[Row]:
        """The rows in the order of their indices."""
        if self._shard:
            raise ShardDone
        with self.path.open("rb") as file:
            for index in sorted(self._offsets):
                file.seek(self._offsets[index])
                yield json.loads(file.readline().partition(b" ")[2])


def _header(job: str | None) -> bytes:
    return json_line({"format_version": 1, "job": job}).encode()


def _set_aside(path: Path, header: bytes) -> None:
    """Copy another job's work to a name of its own. The file itself stays, as it may be locked."""
    if not path.exists():
        return
    with path.open("rb") as file:
        if file.readline() == header or not file.readline():
            return
    shutil.copyfile(path, aside := path.with_name(f"{path.name}.{fingerprint(path)[:8]}"))
    notice(
        f"{path} is from a run with other problems, settings or code. It is now {aside.name}; "
        "to resume that run, give it its name back"
    )


@contextmanager
def journal_beside(output: Path | None) -> Iterator[Path]:
    """Where a command keeps its progress towards `output`. It is that command's alone."""
    if output is None:
        with tempfile.TemporaryDirectory() as temporary:
            yield Path(temporary, "journal")
        return
    partial = Path(f"{output}{PARTIAL}")
    partial.parent.mkdir(parents=True, exist_ok=True)
    with partial.open("ab") as held:
        try:
            fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another run is writing {output}; wait, or name another") from None
        try:
            yield partial
            partial.unlink()
        finally:
            if not os.fstat(held.fileno()).st_size:  # it failed before it began
                partial.unlink(missing_ok=True)
