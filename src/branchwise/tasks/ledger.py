"""The split that each problem was given, so that it stays there as the data grows."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Self

from branchwise.files import Row, fingerprint, read_versioned, write_json
from branchwise.tasks.patterns import Keys, identity, pattern
from branchwise.tasks.problem import Problem

FORMAT_VERSION = 1
HELD_OUT_FIRST = ("test", "validation", "train")


class Ledger:
    """It holds only hashes, and forgets no problem that is removed."""

    def __init__(self, entries: Mapping[str, str] = {}) -> None:
        """By question and oldest first: the split, the pattern and any named group."""
        self._entries: dict[str, str] = {}
        self._ages: dict[str, int] = {}
        self._splits_of_kin: dict[str, set[str]] = defaultdict(set)
        for question, entry in entries.items():
            self._enter(question, entry)

    @classmethod
    def load(cls, path: Path, drawing: str) -> Self:
        """`drawing` stands for the settings of the splits. Each has a ledger of its own."""
        return cls(_drawings(path).get(drawing, {}))

    def save(self, path: Path, drawing: str) -> None:
        drawings = _drawings(path) | {drawing: self._entries}
        write_json(path, {"format_version": FORMAT_VERSION, "drawings": drawings})

    def record(self, split: str, problems: Iterable[Problem]) -> None:
        for problem in problems:
            if (question := _hashed(problem)) not in self._entries:
                kin = [fingerprint(pattern(problem.question)), *_named_group(problem)]
                self._enter(question, " ".join([split, *kin]))

    def age(self, problem: Problem) -> int:
        """New problems come last."""
        return self._ages.get(_hashed(problem), len(self._ages))

    def split_of(self, problem: Problem) -> str | None:
        return self._entries.get(_hashed(problem), "").partition(" ")[0] or None

    def split_of_group(self, group: Sequence[Problem], keys: Keys) -> str | None:
        """That of its members, or of problems like them that have been removed."""
        if not self._entries:
            return None
        found = {self.split_of(problem) for problem in group}
        for problem in group:
            for kin in [fingerprint(keys(problem.question)), *_named_group(problem)]:
                found.update(self._splits_of_kin.get(kin, ()))
        return next((split for split in HELD_OUT_FIRST if split in found), None)

    def has_parted(self, pattern: str) -> bool:
        """Such a pattern was taken for the task's wording, and has to remain that."""
        return bool(self._entries) and len(self._splits_of_kin.get(fingerprint(pattern), ())) > 1

    def _enter(self, question: str, entry: str) -> None:
        self._entries[question], self._ages[question] = entry, len(self._ages)
        split, *kin = entry.split()
        for one in kin:
            self._splits_of_kin[one].add(split)


def _drawings(path: Path) -> Row:
    return dict(read_versioned(path, FORMAT_VERSION)["drawings"]) if path.is_file() else {}


def _hashed(problem: Problem) -> str:
    return fingerprint(identity(problem.question))


def _named_group(problem: Problem) -> list[str]:
    return [fingerprint("group", problem.group)] if problem.group else []
