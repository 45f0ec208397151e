"""Files of sampled solutions: the rows of `solve`, or any rows with a question and solutions."""

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.progress import notice, progress
from branchwise.tasks.cells import Columns, cell, column, text_of
from branchwise.tasks.nesting import once_each
from branchwise.tasks.patterns import groups_of
from branchwise.tasks.problem import Problem
from branchwise.tasks.reading import ProblemReader, is_attempt, known_columns, refuse_faults
from branchwise.tasks.records import Record, read_table
from branchwise.tasks.task import Task, Verdict
from branchwise.tasks.ungraded import Ungraded, UngradedCount

SOLUTIONS_A_BATCH = 64
VERDICT_COLUMNS = (("correct", "is_correct", "verdict"), ("label",))
RIGHT = ("true", "yes", "y", "1", "1.0", "right", "correct")
WRONG = ("false", "no", "n", "0", "0.0", "wrong", "incorrect")


class Sample(NamedTuple):
    answer: str | None
    correct: bool | None  # None: it is ungraded
    score: float | None = None
    tokens: float | None = None


class Attempts(NamedTuple):
    """One row of such a file."""

    record: Record
    problem: Problem
    solutions: list[str]
    listed: bool  # whether the row holds a list of them
    cells: Row | None = None  # as `grade` writes them back
    absent: Collection[int] = ()  # the replies that are null, as where a request had failed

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
        Sample(c.get("ballot") or c["answer"], c["correct"], c["score"], tokens)
        for c, tokens in zip(candidates, lengths, strict=True)
    ]


def read_attempts(
    path: Path, task: Task, columns: Columns, trusts_verdicts: bool = True
) -> Iterator[Attempts]:
    """Without `trusts_verdicts`, a row of `solve` is read like any other."""
    known = known_columns(task, columns)
    return attempts_in(
        read_table(path, known, task.grader.longest_row), str(path), task, columns, trusts_verdicts
    )


def attempts_in(
    records: Iterable[Record],
    source: str,
    task: Task,
    columns: Columns,
    trusts_verdicts: bool = True,
) -> Iterator[Attempts]:
    reader, record = ProblemReader(task, columns), None
    for record in once_each(records):
        if "candidates" in record.cells and trusts_verdicts:
            yield _solve_row(record)
            continue
        cells, problem, written = reader.attempt(record)
        listed = isinstance(written, list)
        replies = written if listed else [written]
        solutions = [text_of(record, one) or "" for one in replies]
        absent = [at for at, one in enumerate(replies) if one is None and "status" not in cells]
        yield Attempts(record, problem, solutions, listed, cells, absent)
    if record is None:
        raise InputError(f"{source}: no samples found")
    reader.lettering.finish(source)


def _verdicts(rows: Sequence[Attempts], task: Task) -> list[list[Verdict]]:
    """Each row's verdicts. Rows of `solve` were graded when they were made."""
    known = [_stored(row.record) if row.solved else _by_hand(row, task) for row in rows]
    others = [row for row, own in zip(rows, known, strict=True) if own is None]
    fresh = iter(graded(others, task))
    verdicts = [next(fresh) if own is None else own for own in known]
    ungraded_among(verdicts, task).settle()
    return verdicts


def _by_hand(row: Attempts, task: Task) -> list[Verdict] | None:
    """Where there is no gold to grade against, a column of verdicts serves."""
    if row.problem.gold is not None or not task.needs_gold:
        return None
    if (given := verdicts_in(row.record, len(row.solutions))) is None:
        return None
    return [
        Verdict(task.answer_of(solution), None if right is None else float(right))
        for solution, right in zip(row.solutions, given, strict=True)
    ]


def verdicts_in(record: Record, count: int) -> list[bool | None] | None:
    """Of a row with `count` solutions. None if it has no column for them."""
    if not (name := column(record, "verdict", None, *VERDICT_COLUMNS)):
        return None
    cells = value if isinstance(value := record.cells[name], list) else [value]
    if len(cells) != count:
        raise InputError(f"{record.place}: {count} solutions, but {len(cells)} verdicts")
    words = [(text_of(record, one) or "").casefold() for one in cells]
    if odd := [word for word in words if word not in ("", *RIGHT, *WRONG)]:
        raise InputError(f"{record.place}: '{name}' is {odd[0]!r:.40}, and not true or false")
    return [word in RIGHT if word else None for word in words]


def _stored(record: Record) -> list[Verdict]:
    _solved(record)  # which refuses a row that was solved without a gold
    return [
        Verdict(one["answer"], None, Ungraded(one.get("ungraded") or "it has no verdict"))
        if one["correct"] is None
        else Verdict(one["answer"], float(one.get("reward") or one["correct"]))
        for one in record.cells["candidates"]
    ]


def labelled(rows: Sequence[Attempts], task: Task) -> Iterator[tuple[Problem, str, float]]:
    """The graded solutions with their rewards."""
    for row, own in zip(rows, _verdicts(rows, task), strict=True):
        for solution, verdict in zip(row.solutions, own, strict=True):
            is_cut = row.solved and verdict.answer is None
            if solution and verdict.reward is not None and not is_cut:
                yield row.problem, solution, verdict.reward


def read_samples(path: Path, task: Task, columns: Columns) -> tuple[list[list[Sample]], list[int]]:
    """A list for each problem, and each one's group. Rows with one question are one problem."""
    rows = [*read_attempts(path, task, columns)]
    if not any(row.solved or any(row.solutions) for row in rows):
        raise InputError(f"{path}: no samples found, as every solution is empty")
    by_question: dict[str, list[Sample]] = defaultdict(list)
    for row, own in zip(rows, _verdicts(rows, task), strict=True):
        samples = _solved(row.record) if row.solved else _graded(row, task, own)
        by_question[row.problem.question] += samples
    whole = {q: own for q, own in by_question.items() if all(s.correct is not None for s in own)}
    if left_out := len(by_question) - len(whole):
        notice(f"{left_out} problems have an ungraded sample, and are left out")
    if not any(whole.values()):
        raise InputError(f"{path}: no samples found")
    scored = {s.score is not None for own in whole.values() for s in own if s.answer}
    if len(scored) > 1:
        raise InputError(f"{path}: some solutions have a score and some have none")
    named = {row.problem.question: row.problem.group for row in rows}
    return [*whole.values()], groups_of([*whole], [named[question] for question in whole])


def _solve_row(record: Record) -> Attempts:
    cells = record.cells
    try:
        samples_of(cells)
        solutions = [text_of(record, one["solution"]) or "" for one in cells["candidates"]]
        problem = Problem(str(cells["question"]), group=str(cells.get("group") or ""))
        return Attempts(record, problem, solutions, listed=True)
    except (KeyError, TypeError):
        raise InputError(f"{record.place}: `candidates` is not as `solve` writes it") from None


def _solved(record: Record) -> list[Sample]:
    if record.cells.get("correct") is None and not record.cells.get("ungraded"):
        raise InputError(f"{record.place}: it was solved without a gold answer, so none is graded")
    return [one._replace(score=_score(record, one.score)) for one in samples_of(record.cells)]


def _graded(row: Attempts, task: Task, verdicts: Sequence[Verdict]) -> list[Sample]:
    record, count = row.record, len(row.solutions)
    scores = [record.cells[name].get("score") for name in row.nested] or cell(
        record, "score", None, ["score"], ["agg_scores"], ["scores"]
    )
    if isinstance(scores, dict):  # a harness's own metrics
        scores = None
    if isinstance(scores, list) and not row.listed:  # of its steps
        scores = [scores]
    if not isinstance(scores, list):
        scores = [scores] * (count if scores is None else 1)
    if len(scores) != count:
        raise InputError(f"{record.place}: {count} solutions, but {len(scores)} scores")
    ballots = task.grader.ballots(row.problem, [verdict.answer for verdict in verdicts])
    return [
        Sample(ballot, verdict.correct, _score(record, score))
        for ballot, verdict, score in zip(ballots, verdicts, scores, strict=True)
    ]


def graded(rows: Sequence[Attempts], task: Task) -> list[list[Verdict]]:
    """Each row's verdicts. A gold that is missing or unreadable stops it before any is given."""
    for row in rows:
        if row.problem.gold is None and task.needs_gold:
            raise InputError(f"{row.record.place}: no gold answer to grade against")
    located = [(row.record.place, row.problem) for row in rows]
    refuse_faults(located, [task.grader.unreadable(row.problem) for row in rows])
    pairs = [(row.problem, solution) for row in rows for solution in row.solutions]
    verdicts: list[Verdict] = []
    with progress("grading", len(pairs)) as advance:
        for start in range(0, len(pairs), SOLUTIONS_A_BATCH):
            problems, solutions = zip(*pairs[start : start + SOLUTIONS_A_BATCH], strict=True)
            verdicts += task.grade(problems, solutions)
            advance(len(solutions))
    each = iter(verdicts)
    found = [[next(each) for _ in row.solutions] for row in rows]
    for row, own in zip(rows, found, strict=True):
        for at in row.absent:
            own[at] = Verdict(None, None, Ungraded("the reply is null"))
    return found


def ungraded_among(verdicts: Sequence[Sequence[Verdict]], task: Task) -> UngradedCount:
    count = task.count_ungraded(sum(map(len, verdicts)))
    for verdict in itertools.chain(*verdicts):
        count.add(verdict.reason)
    return count


def _score(record: Record, value: Any) -> float | None:
    """Of a list of the steps' scores, the last one counts."""
    value = next(reversed(value), 0.0) if isinstance(value, list) else value
    if (text := text_of(record, value)) is None:
        return None
    try:
        if math.isfinite(score := float(text)):
            return score
    except ValueError:
        pass
    raise InputError(f"{record.place}: the score {text!r:.40} is not a number such as 0.5")
