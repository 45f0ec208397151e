"""Step labels from a file: Math-Shepherd's, TRL's, PRM800K's or ProcessBench's."""

import itertools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.progress import notice
from branchwise.tasks.format import Codec
from branchwise.tasks.records import Record, column_key, read_table
from branchwise.verifiers.public import SHEPHERD_TAG


class Labelled(NamedTuple):
    question: str
    steps: list[Any]
    labels: list[Any]
    finished: bool = True  # False if it is cut at its first error, as nothing later has a label


def import_step_labels(
    path: Path, codec: Codec, is_held_out: Callable[[str], bool]
) -> Iterator[Row]:
    dropped = 0
    for record in read_table(path, ["input", "label"]):
        if (row := _parse(record)) is None:
            continue
        if is_held_out(row.question):
            dropped += 1
            continue
        texts = [str(step).strip() + codec.format.separator for step in row.steps]
        if row.finished:
            texts[-1] = str(row.steps[-1]).strip()
        tokens = codec.steps(texts, row.finished)
        yield {
            "question": row.question.strip(),
            "split": "train",
            "tokens": [token for step in tokens for token in step],
            "step_ends": list(itertools.accumulate(map(len, tokens))),
            "step_labels": [*map(float, row.labels)],
            "label": float(row.labels[-1]),
        }
    if dropped:
        notice(f"{path}: dropped {dropped} rows on validation or test problems")


def _parse(record: Record) -> Labelled | None:
    """None for a row that its annotator gave up on."""
    cells = {column_key(name): value for name, value in record.cells.items()}
    match cells:
        case {"prompt": str(question), "completions": list(steps), "labels": list(labels)}:
            row = Labelled(question, steps, labels)
        case {"input": str(tagged), "label": str(signed)}:
            row = Labelled(*_math_shepherd(tagged, signed))
        case {"problem": str(question), "steps": list(steps), "label": int(error)}:
            if error not in range(-1, len(steps)):
                raise InputError(f"{record.place}: label is the first wrong step from 0, or -1")
            count = len(steps) if error < 0 else error + 1
            labels = [at != error for at in range(count)]
            row = Labelled(question, steps[:count], labels, count == len(steps))
        case {"question": {"problem": str(question)}, "label": {"steps": list(steps)} as label}:
            try:
                row = _prm800k(question, steps, label.get("finish_reason") == "solution")
            except (KeyError, IndexError, TypeError):
                raise InputError(f"{record.place}: label.steps is not as PRM800K has it") from None
            if not row.steps or label.get("finish_reason") == "bad_problem":
                return None
        case _:
            raise InputError(
                f"{record.place}: expected input and label; prompt, completions and labels; or a "
                "row of PRM800K or ProcessBench"
            )
    in_range = all(isinstance(one, int | float) and 0 <= one <= 1 for one in row.labels)
    if not (row.steps and len(row.steps) == len(row.labels) and in_range):
        raise InputError(f"{record.place}: every step needs one label, + or -, or from 0 to 1")
    return row


def _prm800k(question: str, steps: list[Row], is_solved: bool) -> Labelled:
    """The path that the annotator took, up to its first error. A neutral step counts as right."""
    texts: list[str] = []
    labels: list[bool] = []
    for step in steps:
        rated = [one for one in step.get("completions") or () if one["rating"] is not None]
        if step.get("chosen_completion") is not None:
            taken = step["completions"][step["chosen_completion"]]
        elif human := step.get("human_completion"):
            taken = {"text": human["text"] if isinstance(human, dict) else human, "rating": 1}
        else:
            taken = min(rated, key=lambda one: one["rating"], default={"rating": None})
        if taken["rating"] is None:
            return Labelled(question, texts, labels, finished=False)
        texts.append(taken["text"])
        labels.append(taken["rating"] >= 0)
        if not labels[-1]:
            return Labelled(question, texts, labels, "# Answer" in texts[-1])
    return Labelled(question, texts, labels, is_solved)


def _math_shepherd(tagged: str, signed: str) -> tuple[str, list[str], list[float]]:
    """`signed` is `tagged` with a + or a - in the place of each tag."""
    pieces = tagged.replace("\r\n", "\n").split(SHEPHERD_TAG)[:-1]
    signs = re.match("".join(f"{re.escape(p)}([-+])" for p in pieces), signed.replace("\r\n", "\n"))
    question, marker, first = (pieces or [""])[0].rpartition("Step 1:")
    if not (signs and marker):
        return "", [], []
    steps = [re.sub(r"^\s*Step \d+:", "", step) for step in [first, *pieces[1:]]]
    return question, steps, [float(sign == "+") for sign in signs.groups()]
