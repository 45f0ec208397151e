"""Changing to the bundle that is promoted, while requests go on."""

import asyncio
import gc
from collections.abc import Callable
from pathlib import Path

from branchwise.errors import InputError
from branchwise.progress import notice
from branchwise.server.service import Service
from branchwise.solver.shelf import Shelf

POLL_SECONDS = 0.5


class Rotation:
    """A request keeps the service that it began on."""

    def __init__(
        self,
        service: Service,
        shelf: Shelf | None = None,
        successor: Callable[[Service, Path], Service] = lambda old, _: old,
    ) -> None:
        self.service, self._shelf, self._successor = service, shelf, successor

    async def follow(self) -> None:
        """Each promotion is tried once."""
        tried = None
        while shelf := self._shelf:
            await asyncio.sleep(POLL_SECONDS)
            if (changed := shelf.changed_at()) == tried:
                continue
            tried = changed
            try:
                if (folder := shelf.promoted()) and folder.name != self.service.bundle:
                    await self._change_to(folder)
            except Exception as error:  # whatever is wrong with it, the old one still works
                cause = error if isinstance(error, InputError | OSError) else repr(error)
                notice(f"error: the bundle {self.service.bundle} goes on serving: {cause}")
                self.service.metrics.faults.labels("bundle").inc()

    async def _change_to(self, folder: Path) -> None:
        new = await asyncio.to_thread(self._successor, self.service, folder)
        old, self.service = self.service, new
        new.metrics.watch(new.workers, new.bundle)
        notice(f"Now serving the bundle {new.bundle}")
        while old.requests:
            await asyncio.sleep(POLL_SECONDS)
        await asyncio.to_thread(old.close)
        del old
        gc.unfreeze()
        gc.collect()
        gc.freeze()
