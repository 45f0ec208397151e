"""The task interface: where problems come from, how they are posed, and who judges them."""

import random
from collections.abc import Collection, Iterator, Mapping
from typing import Any, ClassVar

from branchwise.tasks.format import StepFormat
from branchwise.tasks.grader import Grader
from branchwise.tasks.numbers import NumberGrader
from branchwise.tasks.problem import Problem


class Task:
    """Problems from the user's files. A subclass overrides what is particular to its task."""

    grader: Grader = NumberGrader()
    format = StepFormat()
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

    def judge(self, problem: Problem, answer: str | None) -> bool | None:
        """Whether an answer is right; None when there is no gold to say."""
        if problem.gold is None or not self.checkable:
            return None
        return answer is not None and self.grader.is_correct(problem, answer)
