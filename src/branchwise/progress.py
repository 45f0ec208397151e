"""Progress and notices. Both go to standard error, so that standard output stays data."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)

from branchwise.errors import printable

SECONDS_BETWEEN_LOG_LINES = 20

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def notice(message: str) -> None:
    console.print(printable(message))


notice_once = functools.cache(notice)


@contextmanager
def progress(label: str, total: int, done: int = 0) -> Iterator[Callable[..., None]]:
    """Yield a function to call once an item: a bar on a terminal, occasional lines in a log."""
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
    )
    with Progress(*columns, console=console, redirect_stdout=False, refresh_per_second=2) as bar:
        task = bar.add_task(label, total=total, completed=done)
        logged = time.monotonic()

        def advance(count: int = 1) -> None:
            nonlocal logged
            bar.advance(task, count)
            if not console.is_terminal and time.monotonic() - logged > SECONDS_BETWEEN_LOG_LINES:
                logged = time.monotonic()
                notice(f"{label} {bar.tasks[0].completed:.0f}/{total}")

        yield advance
