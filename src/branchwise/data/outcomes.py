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
from branchwise.rows import SolveRow
from branchwise.solver.resuming import settle_ungraded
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
        self._online = task.count_ungraded(0)

    def of(self, rollouts: Sequence[Row]) -> list[Row]:
        """Each one's `label` with its `answer` or `reward`, or else why it is `ungraded`."""
        if self.task.checkable:
            return self._graded(rollouts)
        low, high = self._reward.range
        return [
            {"reward": reward, "label": min(max((reward - low) / (high - low), 0.0), 1.0)}
            for reward in self.rewards(rollouts)
        ]

    def labels(self, rollouts: Sequence[Row]) -> list[float | None]:
        """Of one batch of online training."""
        outcomes = self.of(rollouts)
        for outcome in outcomes:
            self._online.add(outcome.get("ungraded"))
        self._online.total += len(outcomes)
        if self._online.are_too_many or any("ungraded" in outcome for outcome in outcomes):
            self._online.settle()
        return [outcome["label"] for outcome in outcomes]

    def rewards(self, rows: Sequence[Row | SolveRow]) -> list[float]:
        model = self._classifier
        return model.rewards([model.encode(row["question"], row["solution"] or "") for row in rows])

    def labelled(self, rollouts: Collection[Row], scratch: Path) -> Iterator[Row]:
        """The graded rollouts with their outcomes, resumed where an earlier attempt stopped."""

        def outcomes(todo: list[int]) -> Iterator[tuple[int, Row]]:
            positions = {number: position for position, number in enumerate(todo)}
            for number, chunk in enumerate(chunks(rollouts)):
                if number in positions:
                    yield positions[number], {"outcomes": self.of(chunk)}

        count = math.ceil(len(rollouts) / ROWS_A_CHUNK)
        journal = Journal(scratch / "labels").fill(count, "labels", outcomes)
        settle_ungraded(
            journal,
            self.task.count_ungraded(len(rollouts)),
            lambda entry: (outcome.get("ungraded") for outcome in entry["outcomes"]),
        )
        found = (outcome for entry in journal for outcome in entry["outcomes"])
        for outcome, row in zip(found, rollouts, strict=True):
            if outcome["label"] is not None:
                yield {key: row[key] for key in row if key not in _FOR_REPLAY} | outcome

    def _graded(self, rows: Sequence[Row]) -> list[Row]:
        """An unfinished rollout counts as wrong, as it would in evaluation."""
        problems = [self._problems[row["question"]] for row in rows]
        verdicts = self.task.grade(
            problems, [r["solution"] if r["finished"] else None for r in rows]
        )
        return [
            {"answer": one.answer, "label": one.reward}
            | ({"ungraded": str(one.why)} if one.why else {})
            for one in verdicts
        ]

    @functools.cached_property
    def _classifier(self) -> "Classifier":
        from branchwise.models.loading import Loading, pick_device
        from branchwise.verifiers.public import Classifier

        loading = Loading(self._reward.dtype, pick_device("auto"), self._reward.trust_remote_code)
        return Classifier(str(self._reward.model), loading)


def chunks(rollouts: Iterable[Row]) -> Iterator[list[Row]]:
    """With only what a label is judged from, as tokens would take many times the memory."""
    rows = ({key: row[key] for key in ("question", "solution", "finished")} for row in rollouts)
    while chunk := [*itertools.islice(rows, ROWS_A_CHUNK)]:
        yield chunk
