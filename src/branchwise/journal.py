"""The finished items of a long job, appended as they come, so that the job can resume."""

import glob
import json
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Self

from branchwise.files import Row, json_line
from branchwise.progress import progress
from branchwise.shards import ShardDone, current_shard

SHARD_MARK = ".shard-"


class Journal:
    """The first line names the job. A journal that another job left is started afresh, and a last
    line that a kill cut short is dropped. Only offsets stay in memory.

    A shard writes to a file of its own, which the stage proper takes over.
    """

    def __init__(self, path: Path, job: str) -> None:
        self._header = json_line({"format_version": 1, "job": job}).encode()
        self._shard = current_shard()
        self._elsewhere: set[int] = set()
        path.parent.mkdir(parents=True, exist_ok=True)
        if self._shard:
            self._elsewhere = {index for index, _ in self._lines(path)}
            path = path.with_name(f"{path.name}{SHARD_MARK}{self._shard.number}")
        self.path = path
        self._offsets: dict[int, int] = {}
        end = len(self._header)
        for index, line in self._lines(path):
            self._offsets[index] = end
            end += len(line)
        if self._offsets:
            os.truncate(path, end)
        else:
            path.write_bytes(self._header)
        for part in sorted(path.parent.glob(f"{glob.escape(path.name)}{SHARD_MARK}*")):
            for index, line in self._lines(part):
                if index not in self:
                    self._append(index, line)
            part.unlink()

    def _lines(self, path: Path) -> Iterator[tuple[int, bytes]]:
        """The whole lines of this job in a file, with their indices."""
        if not path.exists():
            return
        with path.open("rb") as file:
            if file.readline() == self._header:
                whole = (line for line in file if line.endswith(b"\n"))
                yield from ((int(line.partition(b" ")[0]), line) for line in whole)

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

    def _append(self, index: int, line: bytes) -> None:
        with self.path.open("ab") as file:
            offset = file.seek(0, os.SEEK_END)
            file.write(line)
        self._offsets[index] = offset

    def __iter__(self) -> Iterator[Row]:
        """The rows in the order of their indices."""
        if self._shard:
            raise ShardDone
        with self.path.open("rb") as file:
            for index in sorted(self._offsets):
                file.seek(self._offsets[index])
                yield json.loads(file.readline().partition(b" ")[2])
