"""What use has taught: verdicts on a model's solutions, and the right answers to its questions."""

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from branchwise.errors import InputError
from branchwise.files import Row, check_version, fingerprint, read_jsonl, write_jsonl
from branchwise.progress import notice
from branchwise.tasks.cells import Columns, text_of
from branchwise.tasks.ledger import Ledger
from branchwise.tasks.patterns import Grouping, Keys, identity
from branchwise.tasks.problem import Problem
from branchwise.tasks.reading import ProblemReader, known_columns
from branchwise.tasks.records import Record, read_table
from branchwise.tasks.samples import verdicts_in
from branchwise.tasks.splits import Located
from branchwise.tasks.task import Task

FORMAT_VERSION = 1
SOURCE = "use"  # of the problems that come from it
HELD_OUT_EVERY = 5  # new problems, to show whether a model has learned from the others


class Feedback(NamedTuple):
    question: str
    system: str  # a client's own system prompt
    solution: str
    correct: bool | None
    gold: str | None

    @property
    def subject(self) -> tuple[str, str, str]:
        """A later word on the same subject replaces an earlier one."""
        return self.question, self.system, self.solution


def read_feedback(
    path: Path, task: Task, columns: Columns, takes_answers: bool = False
) -> Iterator[Feedback]:
    """Of a server's log, of solve rows, or of any file with verdicts or golds beside solutions.

    With `takes_answers`, the answers of a log or of solve rows count as right.
    """
    reader, conversations = ProblemReader(task, columns), 0
    for record in read_table(path, known_columns(task, columns), task.grader.longest_row):
        if not record.cells.keys() >= {"question", "solution", "answer", "status"}:
            found = _of_any_row(record, reader)
        elif record.cells.get("messages"):
            found, conversations = [], conversations + 1
        else:
            found = [_of_our_row(record, takes_answers)]
        yield from (one for one in found if one.gold or (one.solution and one.correct is not None))
    if conversations:
        notice(f"{path}: {conversations} rows are left out, as they are turns of a conversation")


def _of_our_row(record: Record, takes_answers: bool) -> Feedback:
    """Its `answer` is the model's."""
    keys = ("question", "system", "solution", "answer", "gold")
    question, system, solution, answer, gold = (text_of(record, record.cells.get(k)) for k in keys)
    if not question:
        raise InputError(f"{record.place}: no question")
    (correct,) = verdicts_in(record, 1) or [None]
    gold = gold or (answer if takes_answers and correct is not False else None)
    return Feedback(question, system or "", solution or "", correct, gold)


def _of_any_row(record: Record, reader: ProblemReader) -> list[Feedback]:
    _, problem, written = reader.attempt(record)
    solutions = written if isinstance(written, list) else [written]
    verdicts = verdicts_in(record, len(solutions)) or [None] * len(solutions)
    return [
        Feedback(problem.question, "", text_of(record, solution) or "", correct, problem.gold)
        for solution, correct in zip(solutions, verdicts, strict=True)
    ]


def load_feedback(path: Path) -> list[Feedback]:
    rows = read_jsonl(path) if path.is_file() else []
    for row in rows:
        check_version(row.pop("format_version", None), FORMAT_VERSION, path)
    return [Feedback(**row) for row in rows]


def save_feedback(path: Path, feedback: Iterable[Feedback]) -> None:
    write_jsonl(path, ({"format_version": FORMAT_VERSION} | one._asdict() for one in feedback))


def lessons_of(
    feedback: Sequence[Feedback],
    task: Task,
    splits: Mapping[str, Located],
    ledger: Ledger,
    grouping: Grouping | None,
) -> tuple[dict[str, Located], list[Row]]:
    """Further problems by split, and labelled solutions for verifiers.

    None joins the test: feedback is mostly on one model's mistakes, so any other would look better.
    """
    if not feedback:
        return {}, []
    questions = {name: [problem.question for _, problem in own] for name, own in splits.items()}
    keys = Keys([*itertools.chain(*questions.values())], grouping, ledger.has_parted)
    order = sorted(splits, key=lambda name: (name != "train", name != "validation"))
    homes = {keys(question): name for name in order for question in questions[name]}
    known = {identity(question) for own in questions.values() for question in own}
    problems: dict[str, dict[str, Problem]] = {"train": {}, "validation": {}}
    verdicts, left_out = [], Counter[str]()
    for number, one in enumerate(feedback, 1):
        gold = one.gold or (task.answer_of(one.solution) if one.correct else None)
        problem, key = Problem(one.question, gold, f"{SOURCE}-{number}"), keys(one.question)
        is_drawn = gold and int(fingerprint(key), 16) % HELD_OUT_EVERY == 0
        split = homes.get(key) or ledger.split_of_group([problem], keys)
        if (split := split or ("validation" if is_drawn else "train")) not in problems:
            left_out["are of test problems, or like them"] += 1
            continue
        ledger.record(split, [problem])
        question = "\n\n".join(filter(None, [one.system, one.question]))
        if split == "train" and one.solution and one.correct is not None:
            verdicts.append({"question": question, "solution": one.solution, "label": one.correct})
        if gold and identity(question) not in known:
            try:
                posed = _gradable(replace(problem, question=question), task)
                problems[split][identity(question)] = posed
            except InputError:  # a client's mistake must not stop the pipeline
                left_out["give no problem that the grader can judge"] += 1
    if any(counts := [*map(len, problems.values()), len(verdicts)]):
        notice("use adds {} training problems, {} for validation, and {} verdicts".format(*counts))
    for why, count in left_out.items():
        notice(f"{count} rows of feedback {why}")
    return {name: [(SOURCE, p) for p in own.values()] for name, own in problems.items()}, verdicts


def _gradable(problem: Problem, task: Task) -> Problem:
    problem = task.problem(problem)
    if task.grader.reads_rows:  # it may need columns that no request has
        problem = task.grader.prepared(problem)
        task.grade([problem], [problem.gold])
    if fault := task.grader.unreadable(problem):
        raise InputError(fault)
    return problem
