"""Functions as graders: plain ones, and those written for TRL or verl, called unchanged."""

import asyncio
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

from branchwise.errors import InputError
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.grading.numbers import same_number
from branchwise.tasks.problem import Problem


class FunctionGrader(Grader):
    """The function says what is right. Votes go by the answer that a solution states."""

    reads_rows = True

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self.signature = inspect.signature(function)
        if not self.signature.parameters.keys() & {"completions", "solution_str", "gold"}:
            raise InputError(
                f"grader '{name}' is neither a subclass of branchwise.Grader, nor a function with "
                "TRL's parameter `completions`, verl's `solution_str`, or `gold`"
            )

    def equivalent(self, gold: str, answer: str) -> bool:
        return bool(same_number(gold, answer)) or super().equivalent(gold, answer)

    def rewards(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[str],
        verdicts: Sequence[float | None],
    ) -> list[float | None]:
        if "completions" in self.signature.parameters:
            found = list(self._call(_for_trl(problems, solutions)))
        else:
            offer = _for_verl if "solution_str" in self.signature.parameters else self._for_plain
            found = [self._call(offer(*one)) for one in zip(problems, solutions, strict=True)]
        if len(found) != len(solutions):
            raise InputError(f"grader '{self.name}': {len(found)} rewards for {len(solutions)}")
        return [*map(self._reward, found)]

    def _for_plain(self, problem: Problem, solution: str) -> dict[str, Any]:
        own = {"question": problem.question, "gold": problem.gold, "solution": solution}
        return problem.data | own | {"answer": self.extract(solution) or ""}

    def _call(self, offered: dict[str, Any]) -> Any:
        parameters = self.signature.parameters
        if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
            offered = {name: offered[name] for name in parameters if name in offered}
        try:
            self.signature.bind(**offered)
        except TypeError as error:
            raise InputError(f"grader '{self.name}': {error}, and no column has it") from None
        result = self.function(**offered)
        return asyncio.run(result) if inspect.iscoroutine(result) else result

    def _reward(self, value: Any) -> float | None:
        """TRL skips a row with None, and verl allows a dict with a `score`."""
        value = value.get("score", value) if isinstance(value, dict) else value
        try:
            return None if value is None or math.isnan(value) else float(value)
        except TypeError:
            raise InputError(f"grader '{self.name}' gave {value!r:.60} for a reward") from None


def _for_trl(problems: Sequence[Problem], solutions: Sequence[str]) -> dict[str, Any]:
    """A list for each column. As in TRL, a chat's completion is a list of one message."""
    rows = [
        dict.fromkeys(["answer", "solution", "ground_truth"], problem.gold) | problem.data
        for problem in problems
    ]
    prompts = [problem.data.get("prompt", problem.question) for problem in problems]
    completions = [
        [{"role": "assistant", "content": solution}] if isinstance(prompt, list) else solution
        for prompt, solution in zip(prompts, solutions, strict=True)
    ]
    names = {name for row in rows for name in row} - {"prompt"}
    columns = {name: [row.get(name) for row in rows] for name in names}
    return columns | {"prompts": prompts, "completions": completions}


def _for_verl(problem: Problem, solution: str) -> dict[str, Any]:
    row = problem.data
    return {
        "data_source": row.get("data_source"),
        "solution_str": solution,
        "ground_truth": (row.get("reward_model") or row).get("ground_truth", problem.gold),
        "extra_info": row.get("extra_info"),
    }
