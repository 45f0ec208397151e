"""Progress and notices. Both go to standard error, so that standard output stays data."""

import functools
import os
import textwrap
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
# `branchwise run` sets this for its stages, and tells their lines from other output by these marks.
WATCHED, NOTICE_MARK, PROGRESS_MARK = "BRANCHWISE_WATCHED", "[notice] ", "[progress] "

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def notice(message: str) -> None:
    _print(NOTICE_MARK, printable(message))


def aside(message: str) -> None:
    """A notice that `branchwise run` leaves to its log."""
    console.print(printable(message))


def _print(mark: str, text: str) -> None:
    console.print(textwrap.indent(text, mark) if WATCHED in os.environ else text)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    return f"{minutes}:{seconds:02}"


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
    with Progress(
        *columns, console=console, redirect_stdout=False, refresh_per_second=2, disable=not total
    ) as bar:
        task = bar.add_task(label, total=total, completed=done)
        logged, every = time.monotonic(), 1 if WATCHED in os.environ else SECONDS_BETWEEN_LOG_LINES

        def advance(count: int = 1) -> None:
            nonlocal logged
            bar.advance(task, count)
            if not console.is_terminal and time.monotonic() - logged > every:
                logged = time.monotonic()
                so_far, left = bar.tasks[0].completed, bar.tasks[0].time_remaining
                told = f"{label} {so_far:.0f}/{total}" + (
                    f", {duration(left)} left" if left else ""
                )
                _print(PROGRESS_MARK, printable(told))

        yield advance
