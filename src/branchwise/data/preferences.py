"""Pairs of a chosen and a rejected reply, from a file or a Hugging Face data set."""

from collections.abc import Callable, Iterator
from pathlib import Path

from branchwise.errors import InputError
from branchwise.progress import notice
from branchwise.tasks.cells import Columns, cell, text_of
from branchwise.tasks.reading import HubSource, ProblemReader, known_columns, read_records
from branchwise.tasks.task import Task

SIDES = ("chosen", "rejected")


def read_preferences(
    source: Path | HubSource, task: Task, columns: Columns, is_held_out: Callable[[str], bool]
) -> Iterator[tuple[str, str, str]]:
    """Each question, chosen reply and rejected reply. Pairs on held-out questions are dropped."""
    reader, dropped = ProblemReader(task, columns), 0
    for record in read_records(source, task, [*known_columns(task, columns), *SIDES]):
        question = reader.question(record)
        chosen, rejected = (text_of(record, cell(record, side, None, [side])) for side in SIDES)
        if not (chosen and rejected):
            raise InputError(f"{record.place}: expected text under both chosen and rejected")
        if is_held_out(question) or chosen == rejected:
            dropped += 1
        else:
            yield question, chosen, rejected
    if dropped:
        notice(f"dropped {dropped} pairs with equal replies, or on validation or test problems")
