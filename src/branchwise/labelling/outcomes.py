"""Outcome labels: 1 if a rollout ends on the right answer, else 0."""

from collections.abc import Iterator, Sequence

from branchwise.files import Row
from branchwise.progress import progress
from branchwise.tasks.problem import Problem
from branchwise.tasks.task import Task


def label_outcomes(
    rollouts: Sequence[Row], problems: Sequence[Problem], task: Task
) -> Iterator[Row]:
    """An unfinished rollout counts as wrong, as it would in evaluation."""
    by_question = {problem.question: problem for problem in problems}
    with progress("labels", len(rollouts)) as advance:
        for row in rollouts:
            answer = task.grader.extract(row["solution"]) if row["finished"] else None
            correct = task.judge(by_question[row["question"]], answer)
            yield row | {"answer": answer, "label": float(bool(correct))}
            advance()
