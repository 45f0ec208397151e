"""Outcome labels from 0 to 1: wrong or right, or a reward model's score within its range."""

import functools
import itertools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from branchwise.data.settings import RewardSettings
from branchwise.files import Row
from branchwise.journal import Journal
from branchwise.tasks.problem import Problem
from branchwise.tasks.task import Task

if TYPE_CHECKING:
    from branchwise.verifiers.public import Classifier

ROWS_A_CHUNK = 512
_FOR_REPLAY = ("draws", "logprobs")  # of no use in training


class Outcomes:
    def __init__(self, task: Task, reward: RewardSettings, problems: Sequence[Problem]) -> None:
        self.task, self._reward = task, reward
        self._problems = {problem.question: problem for problem in problems}

    def of(self, rollouts: Sequence[Row]) -> list[Row]:
        """Each one's `label`, and the `answer` or the `reward` that it comes from."""
        if self.task.checkable:
            return self._graded(rollouts)
        low, high = self._reward.range
        return [
            {"reward": reward, "label": min(max((reward - low) / (high - low), 0.0), 1.0)}
            for reward in self.rewards(rollouts)
        ]

    def rewards(self, rows: Sequence[Row]) -> list[float]:
        model = self._classifier
        return model.rewards([model.encode(row["question"], row["solution"] or "") for row in rows])

    def labelled(self, rollouts: Collection[Row], scratch: Path) -> Iterator[Row]:
        """The rollouts with their outcomes, resumed where an earlier attempt stopped."""

        def outcomes(todo: list[int]) -> Iterator[tuple[int, Row]]:
            positions = {number: position for position, number in enumerate(todo)}
            for number, chunk in enumerate(_chunks(rollouts)):
                if number in positions:
                    yield positions[number], {"outcomes": self.of(chunk)}

        count = math.ceil(len(rollouts) / ROWS_A_CHUNK)
        journal = Journal(scratch / "labels").fill(count, "labels", outcomes)
        found = (outcome for entry in journal for outcome in entry["outcomes"])
        for outcome, row in zip(found, rollouts, strict=True):
            yield {key: row[key] for key in row if key not in _FOR_REPLAY} | outcome

    def _graded(self, rows: Sequence[Row]) -> list[Row]:
        """An unfinished rollout counts as wrong, as it would in evaluation."""
        problems = [self._problems[row["question"]] for row in rows]
        verdicts = self.task.grade(
            problems, [r["solution"] if r["finished"] else None for r in rows]
        )
        return [{"answer": one.answer, "label": one.reward or 0.0} for one in verdicts]

    @functools.cached_property
    def _classifier(self) -> "Classifier":
        from branchwise.models.loading import Loading, pick_device
        from branchwise.verifiers.public import Classifier

        loading = Loading(self._reward.dtype, pick_device("auto"), self._reward.trust_remote_code)
        return Classifier(str(self._reward.model), loading)


def _chunks(rollouts: Iterable[Row]) -> Iterator[list[Row]]:
    """With only what a label is judged from, as tokens would take many times the memory."""
    rows = ({key: row[key] for key in ("question", "solution", "finished")} for row in rollouts)
    while chunk := [*itertools.islice(rows, ROWS_A_CHUNK)]:
        yield chunk
