"""From the rows of a file or a Hugging Face data set to problems."""

import ast
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from branchwise.errors import InputError
from branchwise.progress import notice
from branchwise.settings import Settings
from branchwise.tasks.cells import PLACEHOLDER, Columns, cell, column, how_to_set, text_of
from branchwise.tasks.conversations import with_plain_columns
from branchwise.tasks.grading.extraction import MAX_ANSWER_CHARS
from branchwise.tasks.grading.latex import LatexGrader
from branchwise.tasks.grading.numbers import NumberGrader
from branchwise.tasks.grading.programs import TESTS
from branchwise.tasks.grading.structures import JsonGrader, spelled
from branchwise.tasks.nesting import flattened, once_each
from branchwise.tasks.options import Lettering, Options, options_of
from branchwise.tasks.problem import Problem
from branchwise.tasks.records import Record, arrow_rows, column_key, numbered, read_table
from branchwise.tasks.task import Task

ANSWER_COLUMNS = ("answer", "gold")
ID_COLUMNS = ("id", "unique_id", "idx", "i")
# These count only in a row without any of the task's own names.
OTHER_QUESTIONS = (
    ("query", "instruction", "question_text", "question_stem", "question_content"),
    ("input",),
)
OTHER_ANSWERS = (("final_answer", "ground_truth", "answerkey", "answer_key"), ("target", "answers"))
CHOSEN_OPTION = (("correct", "correct_answer", "label"), ("answer_index", "answer_idx"))
# A model's work. Beside one of these, `solution` is the data set's own.
_REPLIES = ("response", "completion", "generation", "model_response", "model_output")
REPLIES = (*_REPLIES, *(f"{name}s" for name in _REPLIES), "resps")
PERHAPS_REPLIES = re.compile(
    r"(?!seed_|ref|gold|ground|canonical|expected|original)(?!.*_(?:at|by|id|time|type|format)$)"
    r"(?:.*(?:response|output|pred|completion|generat|rollout|repl(?:y|ies)|._solution).*"
    r"|gen|samples|code|model.ans.*|messages)"
)
GROUP_COLUMNS = ("seed_question",)  # GSM-Plus's
PASSAGES = ("body", "passage", "context", "story", "paragraph", "article", "premise", "table")
NOT_ASKED = re.compile(
    r"rationale|explanation|solution|answer|response|output|completion|source|^seed_|^pred"
)
SENTENCE = re.compile(r"(?:[^\W\d]{2,}\W+){5}")

# An answer cell that is really a worked solution, as in GSM8K.
_WORKED = re.compile(r"(?<!#)####(?!#)|\\boxed|\nThe answer is|\nA: .*\Z")
_WITH_DECIMAL_COMMA = re.compile(r"-?(?:\d{1,3}(?:\.\d{3})+|\d+)(?:,\d+)?")


class HubSource(Settings):
    id: str
    """The data set's id on Hugging Face."""
    split: str
    """Its split."""
    configs: tuple[str, ...] = ()
    """Its configurations, which are read one after another."""
    revision: str | None = None
    """Its revision."""


def known_columns(task: Task, columns: Columns) -> list[str]:
    """The names by which a header is recognised."""
    usual = (*task.question_columns, *ANSWER_COLUMNS, *task.solution_columns, "id")
    return [*columns.names, *usual, *OTHER_QUESTIONS[0], *OTHER_ANSWERS[0], "target", *TESTS]


def is_attempt(value: Any) -> bool:
    """Whether a cell holds one model's work, as when a row has a column for each of several."""
    return isinstance(value, dict) and isinstance(value.get("solution"), str)


def read_records(source: Path | HubSource, task: Task, known: Sequence[str]) -> Iterable[Record]:
    if isinstance(source, HubSource):
        return _hub(source)
    return once_each(read_table(source, known, task.grader.longest_row))


def read_problems(
    source: Path | HubSource, task: Task, columns: Columns | None = None
) -> Iterator[tuple[str, Problem]]:
    """Each problem, with the place that it came from."""
    reader, count = ProblemReader(task, columns or Columns()), 0
    records = read_records(source, task, known_columns(task, reader.columns))
    for count, record in enumerate(records, 1):
        yield record.place, reader.problem(record, default_id=str(count))
    name = str(source) if isinstance(source, Path) else source.id
    if not count:
        raise InputError(f"{name}: no problems found")
    reader.lettering.finish(name)


def read_gradable(path: Path, task: Task, columns: Columns) -> list[tuple[str, Problem]]:
    """All of a file's problems, unless the grader cannot read a gold."""
    problems = [*read_problems(path, task, columns)]
    refuse_faults(problems, [task.grader.unreadable(problem) for _, problem in problems])
    return problems


def refuse_faults(problems: Sequence[tuple[str, Problem]], faults: Sequence[str | None]) -> None:
    found = [f"{place}: {one}" for (place, _), one in zip(problems, faults, strict=True) if one]
    if found:
        more = f" (and {len(found) - 1} more rows)" if len(found) > 1 else ""
        raise InputError(
            f"{found[0]}{more}. Mend that, or choose another grader; in a workspace, "
            "`data.clean: true` drops such rows"
        )


def _holds_text(cell: Any) -> bool:
    last = cell[-1] if cell and isinstance(cell, list) else cell
    return last.get("role") == "assistant" if isinstance(last, dict) else isinstance(last, str)


def _listed(cell: str) -> Any:
    """A list, as pandas or JSON write one into a cell; or else the text."""
    with suppress(ValueError, SyntaxError, MemoryError, RecursionError):
        if isinstance(found := ast.literal_eval(cell), list) and all(
            type(one) is str for one in found
        ):
            return found
    return cell


class ProblemReader:
    """Reads the rows of one file, and says once what it had to assume of them."""

    def __init__(self, task: Task, columns: Columns) -> None:
        self.task, self.columns = task, columns
        self.lettering = Lettering(columns.gold_is)
        self._replies: str | None = None  # once a row has that column, every row needs it
        self._warned: set[str] = set()

    def warn_once(self, kind: str, message: str, label: str = "warning: ") -> None:
        if kind not in self._warned:
            self._warned.add(kind)
            notice(label + message)

    def attempt(self, record: Record) -> tuple[dict[str, Any], Problem, Any]:
        """Of a row that holds a model's work: its cells, its problem, and its solution's cell."""
        plain = self._plain(record)
        written = self._written(plain)
        nested = {name: value for name, value in plain.cells.items() if is_attempt(value)}
        if written is None and not nested:
            raise InputError(f"{record.place}: no solution among {', '.join(record.cells)}")
        # Beside `gold`, `answer` is a model's. And the solution must not supply its own gold.
        names = {column_key(name): name for name in record.cells}
        gold = self.columns.answer or ("gold" if "gold" in names else None)
        rest = {name: value for name, value in plain.cells.items() if name != written}
        problem = self._with_row(
            self._problem(plain._replace(cells=rest), "", gold, None), record, written
        )
        cells = dict(record.cells)
        if column_key(gold or "answer") == "answer" and "answer" in names:
            cells["gold"] = cells.pop(names["answer"])  # the extracted answer takes its name
        if written is None:
            return cells, problem, [one["solution"] for one in nested.values()]
        solution = plain.cells[written]
        if column_key(written).endswith("s") and str(solution).startswith("["):
            solution = _listed(solution) if isinstance(solution, str) else solution
        if column_key(written).endswith("resps") and isinstance(solution, list):  # a list a request
            solution = [one for own in solution for one in (own if type(own) is list else [own])]
        return cells, problem, solution["solution"] if written in nested else solution

    def _plain(self, record: Record) -> Record:
        return with_plain_columns(flattened(record, self.columns.names))

    def _written(self, record: Record) -> str | None:
        """The column of the model's work, which must not be mistaken for the reference."""
        named = self.columns.solution or self._replies
        if written := column(record, "solution", named, REPLIES):
            self._replies = written
            return written
        written = column(record, "solution", None, ["solution"], ["solutions"])
        rivals = [name for name in record.cells if PERHAPS_REPLIES.fullmatch(column_key(name))]
        rivals = [name for name in rivals if column_key(name) not in self.task.grader.columns]
        texts = [name for name in rivals if _holds_text(record.cells[name])]
        if written and texts:
            raise InputError(
                f"{record.place}: both '{written}' and '{texts[0]}' could be the model's solution; "
                f"choose with {how_to_set('solution', 'NAME')}"
            )
        return written

    def problem(self, record: Record, default_id: str) -> Problem:
        named = self.columns
        plain = self._plain(record)
        return self._with_row(
            self._problem(plain, default_id, named.answer, named.solution), record
        )

    def _with_row(self, problem: Problem, record: Record, but: str | None = None) -> Problem:
        """A reward function gets every column, as it is in the file."""
        if not self.task.grader.reads_rows:
            return problem
        cells = flattened(record, self.columns.names).cells | record.cells
        row = {name: value for name, value in cells.items() if name != but}
        if "format_version" in row and isinstance(row.get("data"), dict):  # a workspace's own file
            row = row["data"]
        try:
            return self.task.grader.prepared(replace(problem, data=row))
        except InputError as error:
            raise InputError(f"{record.place}: {error}") from None

    def question(self, record: Record) -> str:
        record = self._plain(record)
        return self._question(record, options_of(record, self.columns))[0]

    def _problem(
        self, record: Record, default_id: str, answer_name: str | None, solution_name: str | None
    ) -> Problem:
        task, options = self.task, options_of(record, self.columns)
        question, used = self._question(record, options)
        if column_key(question).rstrip(":") in ("total", "totals", "grand total", "subtotal"):
            raise InputError(f"{record.place}: '{question}' is a row of sums; delete that row")
        usual = [ANSWER_COLUMNS, *OTHER_ANSWERS, *(CHOSEN_OPTION if options else ())]
        answer = column(record, "answer", answer_name, *usual)
        worked = column(record, "solution", solution_name, task.solution_columns)
        try:
            golds, solutions = self._golds(record, answer, worked, options)
        except InputError:
            if not task.grader.reads_rows:
                raise
            golds, solutions = [], []  # such as test cases, which only the function can read
        if any(len(gold) > MAX_ANSWER_CHARS for gold in golds):
            raise InputError(f"{record.place}: the answer is over {MAX_ANSWER_CHARS:,} characters")
        ids = [column(record, "id", self.columns.id, [name]) for name in ID_COLUMNS]
        ids = [name for name in ids if name not in used or self.columns.id]  # as the option I
        names = (text_of(record, record.cells[name]) for name in ids if name)
        data = {k: v for k, v in record.cells.items() if k not in (*used, answer, worked, *ids)}
        self._warn_of_unasked(record, data)
        group = text_of(record, cell(record, "group", self.columns.group, GROUP_COLUMNS))
        gold, name = next(iter(golds), None), next(filter(None, names), default_id)
        try:
            return task.problem(
                Problem(question, gold, name, (*solutions,), (*golds[1:],), data, group or "")
            )
        except InputError as error:
            raise InputError(f"{record.place}: {error}") from None

    def _question(self, record: Record, options: Options | None) -> tuple[str, list[str]]:
        """As the model is asked it, and the columns that it is made of."""
        task, named = self.task, self.columns
        usual = task.question_columns, *OTHER_QUESTIONS, task.grader.question_columns
        own = column(record, "question", named.question, *usual)
        used = [*options.columns] if options else []

        def text(name: str | None) -> str:
            if name is None:
                return ""
            used.append(name)
            parts = value if isinstance(value := record.cells[name], list) else [value]
            return "\n".join(filter(None, (text_of(record, part) for part in parts)))

        def filled(placeholder: re.Match[str]) -> str:
            if placeholder[1] == "options" and options:
                return options.listed()
            return text(
                own
                if placeholder[1] == "question" and own
                else column(record, "template", placeholder[1])
            )

        if named.template:
            asked = PLACEHOLDER.sub(filled, named.template).strip()
            parts, options = [asked], None if "{options}" in named.template else options
        else:
            asked = text(own)
            follows = task.context_columns or ["input"] * (column_key(own or "") == "instruction")
            passages = [name for name in self._passages(record) if name != own]
            parts = [text(name) for name in passages if column_key(name) not in follows]
            if parts := [part for part in parts if part not in asked]:
                self.warn_once(
                    "passage",
                    f"the column {' and '.join(passages)} is put before each question",
                    "",
                )
            parts += [asked, text(column(record, "context", None, follows))]
        if not asked:
            raise InputError(
                f"{record.place}: no question: expected text under "
                f"{' or '.join([named.question] if named.question else task.question_columns)}, "
                f"and the row has {', '.join(record.cells)}"
            )
        return "\n".join(filter(None, [*parts, options.listed() if options else ""])), used

    @staticmethod
    def _passages(record: Record) -> list[str]:
        def is_text(value: Any) -> bool:
            return all(isinstance(one, str) for one in (value if type(value) is list else [value]))

        cells = record.cells.items()
        return [name for name, value in cells if column_key(name) in PASSAGES and is_text(value)]

    def _golds(
        self, record: Record, answer: str | None, worked: str | None, options: Options | None
    ) -> tuple[list[str], list[str]]:
        """The accepted answers, and the worked solutions."""
        value, grader = record.cells.get(answer or ""), self.task.grader
        solutions = self._texts(record, record.cells.get(worked or ""))
        if isinstance(grader, JsonGrader):
            gold = spelled(value) if isinstance(value, dict | list) else text_of(record, value)
            gold = gold or (grader.stated(solutions[0]) if solutions else None)
            return [gold] if gold else [], solutions
        if isinstance(value, list) and value and all(isinstance(one, dict) for one in value):
            # TS-LLM's files: [{text, correct}], where `correct` marks a solution, not the label.
            solutions = [str(one.get("text", "")) for one in value if one.get("correct", True)]
            value = None
        golds = self._texts(record, value)
        if len(golds) == 1 and _WORKED.search(golds[0]):
            solutions, golds = solutions or golds, [grader.stated(golds[0]) or golds[0]]
        if not golds and solutions and self.task.checkable:
            if stated := grader.stated(solutions[0]):
                golds = [stated]
            elif len(solutions[0].split()) <= 2:  # no working, only the answer
                golds, solutions = solutions[:1], []
        if options:
            typed = isinstance(value, int | float)
            # A grader of numbers or formulas goes on comparing those, if the file gives them.
            by_value = isinstance(grader, NumberGrader | LatexGrader) and not self.columns.gold_is
            if not (by_value and {*golds} <= {*options.texts} and not typed):
                golds = [self.lettering.letter(record, options, gold, typed) for gold in golds]
        elif not isinstance(value, int | float):
            golds = [self._in_points(record, gold) for gold in golds]
        if len(golds) > 1 and not self.columns.several:
            raise InputError(
                f"{record.place}: {len(golds)} answers; say whether any one of them is right, or "
                f"they are parts of one answer, with {how_to_set('several', 'any|parts')}"
            )
        return [", ".join(golds)] if golds and self.columns.several == "parts" else golds, solutions

    @staticmethod
    def _texts(record: Record, value: Any) -> list[str]:
        texts = (text_of(record, one) for one in (value if isinstance(value, list) else [value]))
        return [*dict.fromkeys(filter(None, texts))]

    def _in_points(self, record: Record, gold: str) -> str:
        """A number with a decimal point. Where semicolons part the cells, commas often mark it."""
        if self.columns.decimal == "," and _WITH_DECIMAL_COMMA.fullmatch(gold):
            return gold.replace(".", "").replace(",", ".")
        either = re.fullmatch(r"-?[1-9]\d{0,2}[.,]\d{3}", gold)
        if either and record.delimiter == ";" and not self.columns.decimal:
            raise InputError(
                f"{record.place}: the answer {gold} is ambiguous, as its mark may group "
                f"thousands; name the decimal mark, a comma or a point, with "
                f"{how_to_set('decimal', 'MARK')}"
            )
        return gold

    def _warn_of_unasked(self, record: Record, data: dict[str, Any]) -> None:
        if type(self.task) is not Task:
            return  # the task has said what the question is
        for name, value in data.items():
            if column_key(name) in self.task.grader.columns or is_attempt(value):
                continue
            if not NOT_ASKED.search(column_key(name)) and SENTENCE.search(f"{value!s:.300} "):
                self.warn_once(
                    f"column {name}",
                    f"{record.place}: the model will not see the column '{name}'; if it belongs to "
                    f"the question, use {how_to_set('template', repr(f'{{{name}}} {{question}}'))}",
                )


def _hub(source: HubSource) -> Iterable[Record]:
    from datasets import load_dataset

    for config in source.configs or [None]:
        try:
            found = load_dataset(source.id, config, split=source.split, revision=source.revision)
        except (OSError, ValueError) as error:
            raise InputError(f"cannot load the data set {source.id}: {error}") from None
        rows = (row for part in found.with_format("arrow").iter(256) for row in arrow_rows(part))
        yield from numbered("/".join(filter(None, [source.id, config, source.split])), rows)
