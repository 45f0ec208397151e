"""From the rows of a file or a Hugging Face data set to problems."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

from branchwise.errors import InputError
from branchwise.progress import notice
from branchwise.settings import Settings
from branchwise.tasks.extraction import MAX_ANSWER_CHARS
from branchwise.tasks.problem import Problem
from branchwise.tasks.tables import Record, column_key, numbered, read_table
from branchwise.tasks.task import Task

ANSWER_COLUMNS = ("answer", "gold")
ID_COLUMNS = ("id", "unique_id", "idx", "i")

# An answer cell that is really a worked solution, as in GSM8K.
_WORKED = re.compile(r"(?<!#)####(?!#)|\\boxed|\nThe answer is")


class Columns(Settings):
    """Column names, for files that do not use the usual ones."""

    question: str | None = None
    answer: str | None = None
    solution: str | None = None
    id: str | None = None

    def known(self, task: Task) -> list[str]:
        named = [column_key(name) for name in self.model_dump(exclude_none=True).values()]
        return [*named, *task.question_columns, *ANSWER_COLUMNS, *task.solution_columns, "id"]


class HubSource(Settings):
    id: str
    split: str
    configs: tuple[str, ...] = ()  # read one after another
    revision: str | None = None


def read_records(source: Path | HubSource, known_columns: Sequence[str]) -> Iterable[Record]:
    return read_table(source, known_columns) if isinstance(source, Path) else _hub(source)


def read_problems(
    source: Path | HubSource, task: Task, columns: Columns | None = None
) -> Iterator[tuple[str, Problem]]:
    """Each problem, with the place that it came from."""
    columns = columns or Columns()
    count, warned = 0, False
    for count, record in enumerate(read_records(source, columns.known(task)), 1):
        problem = problem_of(record, task, columns, default_id=str(count))
        if problem.gold and not warned and not task.grader.understands(problem.gold):
            warned = True
            notice(
                f"warning: {record.place}: {type(task.grader).__name__} cannot read the answer "
                f"{problem.gold!r:.60}, so no solution will match it"
            )
        yield record.place, problem
    if not count:
        raise InputError(f"{source if isinstance(source, Path) else source.id}: no problems found")


def read_solutions(
    path: Path, task: Task, columns: Columns
) -> Iterator[tuple[dict[str, Any], Problem, str]]:
    """For grading: each row's cells, its problem, and the solution that is to be judged."""
    record = None
    for record in read_table(path, columns.known(task)):
        names = {column_key(name): name for name in record.cells}
        solution_column = names.get(column_key(columns.solution or "solution"))
        if solution_column is None:
            raise InputError(f"{record.place}: no solution among {', '.join(record.cells)}")
        # Beside `gold`, `answer` is a model's. And the solution must not supply its own gold.
        gold_column = columns.answer or ("gold" if "gold" in names else None)
        rest = {name: value for name, value in record.cells.items() if name != solution_column}
        named = columns.model_copy(update={"answer": gold_column, "solution": None})
        problem = problem_of(Record(record.place, rest), task, named, default_id="")
        if problem.gold is None:
            raise InputError(f"{record.place}: no gold answer to grade against")
        cells = dict(record.cells)
        if column_key(gold_column or "answer") == "answer" and "answer" in names:
            cells["gold"] = cells.pop(names["answer"])  # the extracted answer takes its name
        yield cells, problem, text_of(record, record.cells[solution_column]) or ""
    if record is None:
        raise InputError(f"{path}: no rows found")


def question_of(record: Record, task: Task, columns: Columns) -> str:
    question = text_of(record, cell(record, "question", columns.question, task.question_columns))
    if not question:
        raise InputError(
            f"{record.place}: no question: expected text under "
            f"{' or '.join([columns.question] if columns.question else task.question_columns)}, "
            f"and the row has {', '.join(record.cells)}"
        )
    context = text_of(record, cell(record, "context", None, task.context_columns))
    return f"{question}\n{context}" if context else question


def problem_of(record: Record, task: Task, columns: Columns, default_id: str) -> Problem:
    question = question_of(record, task, columns)
    answer = cell(record, "answer", columns.answer, ANSWER_COLUMNS)
    worked = text_of(record, cell(record, "solution", columns.solution, task.solution_columns))
    solutions = [worked] if worked else []
    if isinstance(answer, list) and answer and all(isinstance(one, dict) for one in answer):
        # TS-LLM's files: [{text, correct}], where `correct` marks a solution, not the label.
        solutions = [str(one.get("text", "")) for one in answer if one.get("correct", True)]
        gold = None
    elif (gold := text_of(record, answer)) and _WORKED.search(gold):
        solutions, gold = solutions or [gold], task.grader.stated(gold) or gold
    if gold is None and solutions:
        gold = task.grader.stated(solutions[0])
    if gold and len(gold) > MAX_ANSWER_CHARS:
        raise InputError(f"{record.place}: the answer is over {MAX_ANSWER_CHARS:,} characters")
    ids = (cell(record, "id", columns.id, [name]) for name in ID_COLUMNS)
    name = next(filter(None, (text_of(record, one) for one in ids)), default_id)
    try:
        return task.problem(Problem(question, gold, name, tuple(solutions)))
    except InputError as error:
        raise InputError(f"{record.place}: {error}") from None


def cell(record: Record, role: str, named: str | None, usual: Sequence[str]) -> Any:
    """The value in the column that plays `role`, or None if the row has no such column."""
    wanted = [column_key(named)] if named else usual
    found = {name: value for name, value in record.cells.items() if column_key(name) in wanted}
    if named and not found:
        raise InputError(f"{record.place}: no column '{named}' among {', '.join(record.cells)}")
    values = [value for value in found.values() if value not in (None, "")]
    if len(values) > 1 and len({str(value).strip() for value in values}) > 1:
        raise InputError(
            f"{record.place}: both {' and '.join(map(repr, found))} could be the {role}; choose "
            f"with --column {role}=NAME, or data.columns.{role} in params.yaml"
        )
    return values[0] if values else None


def text_of(record: Record, value: Any) -> str | None:
    if isinstance(value, list | dict | bytes):
        raise InputError(f"{record.place}: expected text or a number, found {value!r:.60}")
    if value is None or (type(value) is float and math.isnan(value)):
        return None
    text = str(value).lower() if isinstance(value, bool) else str(value)
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{record.place}: the text holds half of a Unicode surrogate pair")
    return text.replace("\r\n", "\n").strip() or None


def _hub(source: HubSource) -> Iterable[Record]:
    from datasets import load_dataset

    for config in source.configs or [None]:
        try:
            rows = load_dataset(source.id, config, split=source.split, revision=source.revision)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the data set {source.id}: {error}") from None
        yield from numbered("/".join(filter(None, [source.id, config, source.split])), rows)
