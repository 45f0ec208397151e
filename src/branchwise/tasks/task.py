"""The task interface: where problems come from, how they are posed, and who judges them."""

import math
import random
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from numbers import Real
from typing import Any, ClassVar, NamedTuple

from branchwise.errors import InputError
from branchwise.tasks.format import StepFormat
from branchwise.tasks.grading.grader import Equivalence, Grader, Reward
from branchwise.tasks.grading.numbers import NumberGrader
from branchwise.tasks.problem import Problem
from branchwise.tasks.ungraded import CRASHES, RARE, NoGold, Ungraded, UngradedCount

ROUNDING = 1e-6  # as 0.7 + 0.2 + 0.1 falls short of full marks


class Verdict(NamedTuple):
    answer: str | None
    reward: float | None  # from 0 to 1
    why: Ungraded | None = None  # there is no reward

    @property
    def correct(self) -> bool | None:
        """Only full marks are right."""
        return None if self.reward is None else self.reward == 1

    @property
    def part_marks(self) -> float | None:
        return None if self.reward in (0, 1) else self.reward

    @property
    def reason(self) -> str | None:
        return None if self.why is None else str(self.why)

    @property
    def ungraded(self) -> str | None:
        """Why grading failed. A problem without a gold was not meant to be graded."""
        return None if isinstance(self.why, NoGold) else self.reason


class Task:
    """Problems from the user's files. A subclass overrides what is particular to its task."""

    grader: Grader = NumberGrader()
    format = StepFormat()
    made_with: Mapping[str, Any] = {}  # the options of its class
    most_ungraded = RARE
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

    def answer_of(self, solution: str) -> str | None:
        """For votes, which go on where a grader crashes. `grade` tells of the crash."""
        try:
            return self.grader.extract(solution)
        except CRASHES:
            return None

    @property
    def equivalent(self) -> Equivalence:
        return Equivalence(self.grader)

    def count_ungraded(self, total: int, unit: str = "solutions") -> UngradedCount:
        return UngradedCount(total, self.most_ungraded, unit)

    def grade(self, problems: Sequence[Problem], solutions: Sequence[str | None]) -> list[Verdict]:
        """Of each problem's solution. None stands for an unfinished one, which earns nothing."""
        verdicts = [self._by_answer(*pair) for pair in zip(problems, solutions, strict=True)]
        written = {
            index: solution
            for index, solution in enumerate(solutions)
            if solution is not None and self._has_last_word(verdicts[index])
        }
        asked, judged = [problems[i] for i in written], [verdicts[i].reward for i in written]
        rewards = self._rewards(asked, [*written.values()], judged) if written else []
        for index, reward in zip(written, rewards, strict=True):
            verdicts[index] = _with_reward(verdicts[index], reward)
        return verdicts

    def _has_last_word(self, verdict: Verdict) -> bool:
        """A subclass's `rewards` may know how to judge without a gold."""
        goldless = isinstance(verdict.why, NoGold) and not self.grader.reads_rows
        return verdict.why is None or goldless

    def _by_answer(self, problem: Problem, solution: str | None) -> Verdict:
        answer = None
        try:
            answer = None if solution is None else self.grader.extract(solution)
            return _with_reward(Verdict(answer, None), self._share(problem, answer))
        except InputError:
            raise
        except CRASHES as error:
            return Verdict(answer, None, Ungraded.of(error))

    def _share(self, problem: Problem, answer: str | None) -> Reward:
        if self.grader.reads_rows:
            return NoGold(lack) if (lack := self.grader.lack(problem)) else 0.0
        others = (replace(problem, gold=gold) for gold in problem.accepted)
        verdicts = [self.judge(one, answer) for one in [problem, *others]]
        if verdicts[0] is None and (problem.gold is None or not self.checkable):
            return NoGold()
        # A user's grader may return a share, or merely something truthy, such as a match.
        share = max(float(v if isinstance(v, Real) else bool(v)) for v in verdicts)
        if not share and (fault := self.grader.unreadable(problem)):
            return Ungraded(fault)
        return share

    def _rewards(
        self, problems: list[Problem], solutions: list[str], verdicts: list[float | None]
    ) -> Sequence[Reward]:
        """After a crash, each solution is tried alone, so that it costs no other its verdict."""
        try:
            return self.grader.rewards(problems, solutions, verdicts)
        except InputError:
            raise
        except CRASHES as error:
            if len(solutions) == 1:
                return [Ungraded.of(error)]
        alone = zip(problems, solutions, verdicts, strict=True)
        return [self._rewards([p], [s], [v])[0] for p, s, v in alone]

    def judge(self, problem: Problem, answer: str | None) -> bool | None:
        """Whether an answer is right; None when there is no gold to say."""
        if problem.gold is None or not self.checkable:
            return None
        return answer is not None and self.grader.is_correct(problem, answer)


def _with_reward(verdict: Verdict, reward: Reward) -> Verdict:
    if isinstance(reward, Ungraded):
        return Verdict(verdict.answer, None, reward)
    if reward is None or math.isnan(reward):
        return Verdict(verdict.answer, None, verdict.why or Ungraded("the grader gave no reward"))
    if reward > 1 + ROUNDING:
        raise InputError(
            f"the grader gave a reward of {reward:g}, and full marks are 1; divide its rewards by "
            "the most that it can give"
        )
    return Verdict(verdict.answer, 1.0 if reward >= 1 - ROUNDING else max(float(reward), 0.0))
