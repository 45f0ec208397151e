"""Outcome labels from 0 to 1: wrong or right, or a reward model's score within its range."""

import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from branchwise.files import Row
from branchwise.journal import Journal
from branchwise.labelling.settings import RewardSettings
from branchwise.tasks.problem import Problem
from branchwise.tasks.task import Task

if TYPE_CHECKING:
    from branchwise.verifiers.public import Classifier

ROWS_A_CHUNK = 512


class Outcomes:
    def __init__(self, task: Task, reward: RewardSettings, problems: Sequence[Problem]) -> None:
        self.task, self._reward = task, reward
        self._problems = {problem.question: problem for problem in problems}

    def of(self, rollouts: Sequence[Row]) -> list[Row]:
        """Each one's `label`, and the `answer` or the `reward` that it comes from."""
        if self.task.checkable:
            return [*map(self._graded, rollouts)]
        low, high = self._reward.range
        return [
            {"reward": reward, "label": min(max((reward - low) / (high - low), 0.0), 1.0)}
            for reward in self.rewards(rollouts)
        ]

    def rewards(self, rows: Sequence[Row]) -> list[float]:
        model = self._classifier
        return model.rewards([model.encode(row["question"], row["solution"] or "") for row in rows])

    def labelled(self, rollouts: Sequence[Row], scratch: Path) -> Iterator[Row]:
        """The rollouts with their outcomes, resumed where an earlier attempt stopped."""
        chunks = [rollouts[at : at + ROWS_A_CHUNK] for at in range(0, len(rollouts), ROWS_A_CHUNK)]
        journal = Journal(scratch / "labels", scratch.name).fill(
            len(chunks),
            "labels",
            lambda todo: enumerate({"outcomes": self.of(chunks[i])} for i in todo),
        )
        for chunk, entry in zip(chunks, journal, strict=True):
            yield from (row | found for row, found in zip(chunk, entry["outcomes"], strict=True))

    def _graded(self, row: Row) -> Row:
        """An unfinished rollout counts as wrong, as it would in evaluation."""
        answer = self.task.grader.extract(row["solution"]) if row["finished"] else None
        correct = self.task.judge(self._problems[row["question"]], answer)
        return {"answer": answer, "label": float(bool(correct))}

    @functools.cached_property
    def _classifier(self) -> "Classifier":
        from branchwise.models.loading import Loading, pick_device
        from branchwise.verifiers.public import Classifier

        loading = Loading(self._reward.dtype, pick_device("auto"), self._reward.trust_remote_code)
        return Classifier(str(self._reward.model), loading)
