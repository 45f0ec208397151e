"""Files of sampled solutions: the rows of `solve`, or any rows with a question and solutions."""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.tasks.cells import Columns, cell, column, text_of
from branchwise.tasks.problem import Problem
from branchwise.tasks.reading import ProblemReader, is_attempt, known_columns
from branchwise.tasks.records import Record, read_table
from branchwise.tasks.task import Task, Verdict


class Sample(NamedTuple):
    answer: str | None
    correct: bool
    score: float | None = None
    tokens: float | None = None


class Attempts(NamedTuple):
    """One row of such a file."""

    record: Record
    problem: Problem
    solutions: list[str]
    listed: bool  # whether the row holds a list of them

    @property
    def solved(self) -> bool:
        return "candidates" in self.record.cells

    @property
    def answered(self) -> list[Row]:
        """Of a row of `solve`, the candidates to learn from. The others were mostly cut short."""
        return [one for one in self.record.cells["candidates"] if one["answer"] is not None]

    @property
    def nested(self) -> list[str]:
        """The columns that hold its solutions, if each has its own."""
        names = [name for name, value in self.record.cells.items() if is_attempt(value)]
        own = [
            name for name in names if self.record.cells[name]["solution"].strip() in self.solutions
        ]
        return own if len(own) == len(self.solutions) else []

    def with_scores(self, scores: Sequence[float | None]) -> Row:
        cells = self.record.cells
        if self.nested:
            scored = zip(self.nested, scores, strict=True)
            return cells | {name: cells[name] | {"score": score} for name, score in scored}
        if not self.solved:
            name = column(self.record, "score", None, ["score"]) or "score"
            return cells | {name: [*scores] if self.listed else scores[0]}
        candidates = zip(cells["candidates"], scores, strict=True)
        chosen = dict(zip(self.solutions, scores, strict=True)).get(cells.get("solution") or "")
        return cells | {"score": chosen, "candidates": [c | {"score": s} for c, s in candidates]}


def samples_of(row: Row) -> list[Sample]:
    """The candidates of a `solve` row, each with its length or an even share of the tokens."""
    candidates = row["candidates"]
    sampled, lengths = row["tokens"]["sampled"], [c.get("tokens", 0) for c in candidates]
    if sum(lengths) != sampled:
        lengths = [sampled / len(candidates) for _ in candidates]
    return [
        Sample(c.get("ballot") or c["answer"], bool(c["correct"]), c["score"], tokens)
        for c, tokens in zip(candidates, lengths, strict=True)
    ]


def read_attempts(path: Path, task: Task, columns: Columns) -> Iterator[Attempts]:
    return attempts_in(read_table(path, known_columns(task, columns)), str(path), task, columns)


def attempts_in(
    records: Iterable[Record], source: str, task: Task, columns: Columns
) -> Iterator[Attempts]:
    reader, record = ProblemReader(task, columns), None
    for record in records:
        if "candidates" in record.cells:
            yield _solve_row(record)
            continue
        _, problem, written = reader.attempt(record)
        listed = isinstance(written, list)
        solutions = [text_of(record, one) or "" for one in (written if listed else [written])]
        yield Attempts(record, problem, solutions, listed)
    if record is None:
        raise InputError(f"{source}: no samples found")
    reader.lettering.finish(source)


def labelled(row: Attempts, task: Task) -> list[tuple[str, float]]:
    """Its solutions with their rewards. Rows of `solve` were graded when they were made."""
    if row.solved:
        _solved(row.record)  # which refuses those that were not
        return [(c["solution"], float(c.get("reward") or c["correct"])) for c in row.answered]
    verdicts = zip(row.solutions, _verdicts(row, task), strict=True)
    return [(solution, verdict.reward or 0.0) for solution, verdict in verdicts]


def read_samples(path: Path, task: Task, columns: Columns) -> list[list[Sample]]:
    """A list for each problem. Rows with the same question belong to one, wherever they are."""
    by_question: dict[str, list[Sample]] = defaultdict(list)
    for row in read_attempts(path, task, columns):
        by_question[row.problem.question] += (
            _solved(row.record) if row.solved else _graded(row, task)
        )
    if not any(by_question.values()):
        raise InputError(f"{path}: no samples found")
    scored = {s.score is not None for own in by_question.values() for s in own if s.answer}
    if len(scored) > 1:
        raise InputError(f"{path}: some solutions have a score and some have none")
    return [*by_question.values()]


def _solve_row(record: Record) -> Attempts:
    cells = record.cells
    try:
        samples_of(cells)
        solutions = [text_of(record, one["solution"]) or "" for one in cells["candidates"]]
        return Attempts(record, Problem(str(cells["question"])), solutions, listed=True)
    except (KeyError, TypeError):
        raise InputError(f"{record.place}: `candidates` is not as `solve` writes it") from None


def _solved(record: Record) -> list[Sample]:
    if record.cells.get("correct") is None:
        raise InputError(f"{record.place}: it was solved without a gold answer, so none is graded")
    return [one._replace(score=_score(record, one.score)) for one in samples_of(record.cells)]


def _graded(row: Attempts, task: Task) -> list[Sample]:
    record, count = row.record, len(row.solutions)
    verdicts = _verdicts(row, task)
    scores = [record.cells[name].get("score") for name in row.nested] or cell(
        record, "score", None, ["score"], ["scores"]
    )
    if not isinstance(scores, list):
        scores = [scores] * (count if scores is None else 1)
    if len(scores) != count:
        raise InputError(f"{record.place}: {count} solutions, but {len(scores)} scores")
    ballots = task.grader.ballots(row.problem, [verdict.answer for verdict in verdicts])
    return [
        Sample(ballot, bool(verdict.correct), _score(record, score))
        for ballot, verdict, score in zip(ballots, verdicts, scores, strict=True)
    ]


def _verdicts(row: Attempts, task: Task) -> list[Verdict]:
    if row.problem.gold is None and task.needs_gold:
        raise InputError(f"{row.record.place}: no gold answer to grade against")
    return task.grade([row.problem] * len(row.solutions), row.solutions)


def _score(record: Record, value: Any) -> float | None:
    if (text := text_of(record, value)) is None:
        return None
    try:
        if math.isfinite(score := float(text)):
            return score
    except ValueError:
        pass
    raise InputError(f"{record.place}: the score {text!r:.40} is not a number such as 0.5")
