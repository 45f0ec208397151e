"""The grader interface, which as it stands grades exact text."""

import re
from collections.abc import Hashable, Sequence

from branchwise.errors import InputError
from branchwise.tasks.grading.extraction import MAX_ANSWER_CHARS, reply_of, stated_answers
from branchwise.tasks.problem import Problem
from branchwise.tasks.records import MAX_ROW_CHARS
from branchwise.tasks.ungraded import CRASHES, Ungraded

Reward = float | Ungraded | None


class Grader:
    """One extraction and one equivalence, for labels, votes and evaluation alike.

    As it stands, it compares text, ignoring letter case, spacing and surrounding punctuation.
    """

    reads_rows = False  # whether it judges by a problem's whole row, and so needs no gold
    columns: tuple[str, ...] = ()  # those that are meant for it, and not for the model
    question_columns: tuple[str, ...] = ()  # further names that its data sets use
    longest_row = MAX_ROW_CHARS  # of a JSON Lines file

    def prepared(self, problem: Problem) -> Problem:
        """A problem that was read with its whole row, as this grader needs it."""
        return problem

    def extract(self, solution: str) -> str | None:
        """The answer that a solution ends on: the last one it states, or else one it implies."""
        solution = reply_of(solution)
        answer = self.stated(solution) or self.implied(solution)
        return answer if answer and len(answer) <= MAX_ANSWER_CHARS else None

    def stated(self, solution: str) -> str | None:
        return next(filter(None, (self.read(*found) for found in stated_answers(solution))), None)

    def read(self, text: str, boxed: bool) -> str | None:
        """The answer in a box or in the line after a marker; None if it holds none."""
        if not boxed:
            text = re.split(r"(?<=\w\w)[.!]\s+(?=[A-Z])", text)[0]
        return _bare(re.sub(r"\\text(?:bf)?\{([^{}]*)\}", r"\1", text)) or None

    def implied(self, solution: str) -> str | None:
        """The answer of a solution that has no marker."""
        return _bare(solution.strip().rpartition("\n")[2]) or None

    def equivalent(self, gold: str, answer: str) -> bool:
        return _bare(gold).casefold() == _bare(answer).casefold()

    def vote_key(self, answer: str) -> Hashable | None:
        """A shortcut: two answers that both have a key are equivalent if their keys are equal."""
        return _bare(answer).casefold()

    def ballots(self, problem: Problem, answers: Sequence[str | None]) -> list[str | None]:
        """What each answer votes for. It may use the question, and nothing that judges it."""
        return [*answers]

    def understands(self, gold: str) -> bool:
        """Whether any answer could match this gold."""
        return True

    def lack(self, problem: Problem) -> str | None:
        """What a grader that reads rows misses in this one, such as an unlabelled question."""
        return None

    def faults(self, problems: Sequence[Problem]) -> list[str | None]:
        """For each problem, why no solution of it could be graded rightly, if that is so."""
        return [*map(self.unreadable, problems)]

    def unreadable(self, problem: Problem) -> str | None:
        if problem.gold is None or self.understands(problem.gold):
            return None
        return f"{type(self).__name__} cannot read the answer {problem.gold!r:.60}"

    def is_correct(self, problem: Problem, answer: str) -> bool:
        return problem.gold is not None and self.equivalent(problem.gold, answer)

    def rewards(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[str],
        verdicts: Sequence[float | None],
    ) -> Sequence[Reward]:
        """The last word on a batch of whole solutions, each from 0 to 1, or None for no verdict.

        `verdicts` are those of `is_correct`, which saw only the answers.
        """
        return list(verdicts)


class NoGrader(Grader):
    """Stands in for a plug-in that only a model's card names. Answers still vote, as text."""

    def is_correct(self, problem: Problem, answer: str) -> bool:
        raise InputError(
            "the model was trained with a task or grader that is a plug-in, and a model's folder "
            "may not choose what code runs. To grade, name it yourself as task.name or task.grader"
        )


def _bare(text: str) -> str:
    return " ".join(text.split()).lstrip(" *_`\"'“”").rstrip(" *_`\"'“”.!")


class Equivalence:
    """Which answers vote together. Those that the grader cannot compare stay apart."""

    def __init__(self, grader: Grader) -> None:
        self._grader = grader
        # A key is good only for the `equivalent` beside which it was written.
        owner = next(kind for kind in type(grader).__mro__ if "equivalent" in vars(kind))
        self.key = grader.vote_key if "vote_key" in vars(owner) else None

    def __call__(self, one: str, other: str) -> bool:
        try:
            return self._grader.equivalent(one, other)
        except CRASHES:
            return one == other
