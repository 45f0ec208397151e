"""The task interface: where problems come from, how they are posed, and who judges them."""

import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple

from branchwise.progress import notice_once
from branchwise.tasks.format import StepFormat
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.grading.numbers import NumberGrader
from branchwise.tasks.problem import Problem


class Verdict(NamedTuple):
    answer: str | None
    reward: float | None  # from 0 to 1; None when there is nothing to judge by

    @property
    def correct(self) -> bool | None:
        """Only full marks are right."""
        return None if self.reward is None else self.reward == 1

    @property
    def part_marks(self) -> float | None:
        return None if self.reward in (0, 1) else self.reward


class Task:
    """Problems from the user's files. A subclass overrides what is particular to its task."""

    grader: Grader = NumberGrader()
    format = StepFormat()
    made_with: Mapping[str, Any] = {}  # the options of its class
    question_columns: ClassVar[tuple[str, ...]] = ("question", "problem", "prompt")
    context_columns: ClassVar[tuple[str, ...]] = ()  # text that follows the question
    solution_columns: ClassVar[tuple[str, ...]] = ("solution",)
    checkable: ClassVar[bool] = True  # False: no gold answers, and a reward model judges
    search_defaults: ClassVar[Mapping[str, Any]] = {}
    # A model trained from nothing gets one token a match of this, or byte-level BPE without it.
    word_pattern: ClassVar[str | None] = None

    def problem(self, problem: Problem) -> Problem:
        """A problem as read, put in the task's own form. Raises InputError if it is malformed."""
        return problem

    def generate(self) -> list[Problem]:
        """All problems of a task that needs no files."""
        return []

    def demonstrations(self, problem: Problem) -> list[str]:
        """The solutions of a training problem that SFT imitates."""
        return list(problem.solutions)

    def practice(self, held_out: Collection[str], rng: random.Random) -> Iterator[Problem]:
        """Generated pretraining examples, none of them on a question in `held_out`."""
        return iter(())

    @property
    def needs_gold(self) -> bool:
        return self.checkable and not self.grader.reads_rows

    def grade(self, problems: Sequence[Problem], solutions: Sequence[str | None]) -> list[Verdict]:
        """Of each problem's solution. None stands for an unfinished one, which earns nothing."""
        answers = [None if one is None else self.grader.extract(one) for one in solutions]
        rewards = [self._by_answer(*pair) for pair in zip(problems, answers, strict=True)]
        if self.grader.reads_rows:
            rewards = [0.0] * len(rewards)
        if written := {i: one for i, one in enumerate(solutions) if one is not None}:
            asked, judged = [problems[i] for i in written], [rewards[i] for i in written]
            final = self.grader.rewards(asked, [*written.values()], judged)
            for index, reward in zip(written, final, strict=True):
                rewards[index] = reward if reward is None else _clipped(reward)
        return [*map(Verdict, answers, rewards)]

    def _by_answer(self, problem: Problem, answer: str | None) -> float | None:
        others = (replace(problem, gold=gold) for gold in problem.accepted)
        verdicts = [self.judge(one, answer) for one in [problem, *others]]
        if verdicts[0] is None and (problem.gold is None or not self.checkable):
            return None
        # A user's grader may return a share, or merely something truthy, such as a match.
        shares = [float(v if isinstance(v, Real) else bool(v)) for v in verdicts]
        return max(shares)

    def judge(self, problem: Problem, answer: str | None) -> bool | None:
        """Whether an answer is right; None when there is no gold to say."""
        if problem.gold is None or not self.checkable:
            return None
        return answer is not None and self.grader.is_correct(problem, answer)


def _clipped(reward: float) -> float:
    if not 0 <= reward <= 1:
        notice_once("warning: the grader's rewards above 1 count as 1, and those below 0 as 0")
    return min(max(reward, 0.0), 1.0)
