"""A folder of bundles, of which one is promoted. A server follows it."""

from contextlib import suppress
from pathlib import Path
from typing import Annotated

from pydantic import StringConstraints

from branchwise.errors import InputError
from branchwise.files import read_versioned, write_json
from branchwise.settings import Settings

FORMAT_VERSION = 1
RECORD = "promoted.json"

BundleId = Annotated[str, StringConstraints(pattern=r"^[0-9a-f]{12}$")]


class History(Settings):
    format_version: int = FORMAT_VERSION
    promoted: tuple[BundleId, ...] = ()  # the last is served
    withdrawn: tuple[BundleId, ...] = ()


class Shelf:
    def __init__(self, folder: Path) -> None:
        self.folder, self._record = folder, folder / RECORD

    def history(self) -> History:
        if not self._record.is_file():
            return History()
        return History.parse(read_versioned(self._record, FORMAT_VERSION), str(self._record))

    def changed_at(self) -> int | None:
        with suppress(OSError):
            return self._record.stat().st_mtime_ns
        return None

    def promoted(self) -> Path | None:
        return next((self.folder / id for id in reversed(self.history().promoted)), None)

    def promote(self, id: str) -> None:
        old = self.history()
        earlier, withdrawn = (
            [one for one in own if one != id] for own in (old.promoted, old.withdrawn)
        )
        self._write(History(promoted=(*earlier, id), withdrawn=(*withdrawn,)))

    def previous(self) -> Path:
        if len(promoted := self.history().promoted) < 2:
            raise InputError(f"{self.folder} has no earlier bundle to go back to")
        return self.folder / promoted[-2]

    def withdraw(self) -> None:
        old = self.history()
        self._write(
            History(promoted=old.promoted[:-1], withdrawn=old.withdrawn + old.promoted[-1:])
        )

    def _write(self, history: History) -> None:
        write_json(self._record, history.model_dump())
