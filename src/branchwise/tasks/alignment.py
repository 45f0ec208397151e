"""Open-ended instructions (TS-LLM's RLHF task). No answer is right: a reward model scores them."""

from collections.abc import Mapping
from typing import Any, ClassVar

from branchwise.tasks.format import StepFormat
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.task import Task


class WholeText(Grader):
    def extract(self, solution: str) -> str | None:
        return solution.strip() or None

    def stated(self, solution: str) -> None:
        """A reference reply is an example, and not a gold answer."""


class Alignment(Task):
    checkable = False
    grader = WholeText()
    format = StepFormat(prompt="Instruction: {question}\nResponse:\n", final="(?!)")
    question_columns = ("instruction", *Task.question_columns)
    context_columns = ("input",)
    solution_columns = ("solution", "output", "response")
    search_defaults: ClassVar[Mapping[str, Any]] = {"max_tokens": 64, "finish_at_limit": True}
