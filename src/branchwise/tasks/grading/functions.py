"""Functions as graders: plain ones, and those written for TRL or verl, called unchanged."""

import asyncio
import functools
import inspect
import re
import sys
from collections.abc import Callable, Coroutine, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from typing import Any

from branchwise.errors import InputError
from branchwise.tasks.grading.extraction import reply_of
from branchwise.tasks.grading.fences import code_blocks
from branchwise.tasks.grading.grader import Grader, Reward
from branchwise.tasks.grading.numbers import same_number
from branchwise.tasks.problem import Problem
from branchwise.tasks.ungraded import CRASHES, Ungraded

TRL_GOLDS = ("answer", "solution", "ground_truth")
_TAGGED = re.compile(r"(?s).*<answer>(.*?)</answer>")
# On a line of prose, and so not indented or in a comment as it would be in code.
_INTRODUCED = re.compile(
    r"(?im)^(?!\s|# |--|//)(?:.*\banswer\** is\b:?|[#* ]*(?:final )?answer\**:)\**\s*"
)
_MARKED = re.compile(r'(?m)\\boxed|^#### |^A: |\A\{"answer"')
_PROSE_FOLLOWS = re.compile(r"[ \t]*(?:\n|\Z|[*#]|[A-Z][a-z]|I )")


class FunctionGrader(Grader):
    """The function says what is right. Votes go by the reply, or by the answer that it states."""

    reads_rows = True

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self.function, self.name = function, name
        self.parameters = parameters = inspect.signature(function).parameters
        if not parameters.keys() & {"completions", "solution_str", "gold", "solution", "answer"}:
            raise InputError(
                f"grader '{name}' is neither a subclass of branchwise.Grader, nor a function with "
                "TRL's parameter `completions`, verl's `solution_str`, or `solution`, `answer` or "
                "`gold`"
            )
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters.values())
        self._required = [
            one.name
            for one in parameters.values()
            if one.default is one.empty and one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)
        ]

    def extract(self, solution: str) -> str | None:
        """What the reply marks as its answer, or its one block of code, or else all of it."""
        reply = reply_of(solution).strip()
        tagged = _TAGGED.match(reply)
        reply = tagged[1].strip() if tagged else reply
        blocks = code_blocks(reply)
        prose = functools.reduce(lambda text, block: text.replace(block, "", 1), blocks, reply)
        if not tagged and _MARKED.search(prose) and (stated := self.stated(prose)):
            return stated
        if not tagged and (introduced := [*_INTRODUCED.finditer(prose)]):
            line, _, more = (rest := prose[introduced[-1].end() :]).partition("\n")
            if not (_PROSE_FOLLOWS.match(more) or line.endswith(".") or blocks):
                return rest  # such as a query of several lines
            if line and not (blocks and ("```" in line or len(line.split()) > 2)):
                first = re.split(r"(?<=\w\w)\.\s+(?=[A-Z])", line)[0].removesuffix(".")
                return first if re.search(r"\w.*['\"].*['\"]", first) else self.read(line, False)
        return (blocks[0].strip() if len(blocks) == 1 else reply) or None

    def equivalent(self, gold: str, answer: str) -> bool:
        return bool(same_number(gold, answer)) or super().equivalent(gold, answer)

    def lack(self, problem: Problem) -> str | None:
        """A column that a row with a gold lacks is a mistake, which the call reports."""
        if problem.gold is not None:
            return None
        offered = self._offer(problem, "any solution")
        missing = (name for name in self._required if offered.get(name) in (None, [None], [""]))
        name = next((one for one in missing if one not in ("data_source", "extra_info")), None)
        return name and f"the grader takes `{name}`, which the problem does not have"

    def rewards(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[str],
        verdicts: Sequence[float | None],
    ) -> Sequence[Reward]:
        offers = [*map(self._offer, problems, solutions)]
        if "completions" not in self.parameters:
            return [*map(self._one_reward, offers)]
        names = {name for offer in offers for name in offer}
        found = self._call({n: [offer.get(n, [None])[0] for offer in offers] for n in names})
        if not isinstance(found, Iterable):
            raise InputError(f"grader '{self.name}' gave {found!r:.60}, and not a list of rewards")
        if len(rewards := [*map(self._reward, found)]) != len(solutions):
            raise InputError(f"grader '{self.name}': {len(rewards)} rewards for {len(solutions)}")
        return rewards

    def _one_reward(self, offered: dict[str, Any]) -> Reward:
        try:
            return self._reward(self._call(offered))
        except InputError:
            raise
        except CRASHES as error:
            return Ungraded.of(error)

    def _offer(self, problem: Problem, solution: str) -> dict[str, Any]:
        """The arguments that the function may take for one solution."""
        if "completions" in self.parameters:
            return _for_trl(problem, solution)
        if "solution_str" in self.parameters:
            return _for_verl(problem, solution)
        own = {"question": problem.question, "gold": _gold(problem), "solution": solution}
        return problem.data | own | {"answer": self.extract(solution) or ""}

    def _call(self, offered: dict[str, Any]) -> Any:
        if missing := [name for name in self._required if name not in offered]:
            raise InputError(f"grader '{self.name}' takes `{missing[0]}`, and no column has it")
        if not self._takes_any:
            offered = {name: offered[name] for name in self.parameters if name in offered}
        with redirect_stdout(sys.stderr):  # standard output holds results
            result = self.function(**offered)
            return _awaited(result) if inspect.iscoroutine(result) else result

    def _reward(self, value: Any) -> float | None:
        """TRL skips a row with None, and verl allows a dict with a `score`."""
        value = value.get("score", value) if isinstance(value, dict) else value
        if value is not None and not hasattr(value, "__float__"):
            raise InputError(f"grader '{self.name}' gave {value!r:.60} for a reward")
        return None if value is None else float(value)


class UnloadedFunction(FunctionGrader):
    """Stands in for a function that may not run. Answers are read, and vote, just as with it."""

    def __init__(self) -> None:
        super().__init__(lambda solution: None, "unloaded")

    def lack(self, problem: Problem) -> str | None:
        if problem.gold is not None:
            raise InputError("grading needs the bundle's own function: trust it, or name a grader")
        return "the grader is not loaded"


def _awaited(coroutine: Coroutine[Any, Any, Any]) -> Any:
    """On a thread of its own, as the caller's may be running a loop, as a notebook's does."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def _gold(problem: Problem) -> Any:
    """A gold that is no text, such as a list of test cases, is given as the file has it."""
    cells = (problem.data.get(name) for name in ("gold", "answer", "ground_truth"))
    return problem.gold or next((one for one in cells if isinstance(one, list | dict)), None)


def _for_trl(problem: Problem, solution: str) -> dict[str, Any]:
    """A list for each column. As in TRL, a chat's completion is a list of one message."""
    row = (dict.fromkeys(TRL_GOLDS, problem.gold) if problem.gold else {}) | problem.data
    prompt = row.pop("prompt", problem.question)
    is_chat = isinstance(prompt, list)
    completion = [{"role": "assistant", "content": solution}] if is_chat else solution
    return {k: [v] for k, v in (row | {"prompts": prompt, "completions": completion}).items()}


def _for_verl(problem: Problem, solution: str) -> dict[str, Any]:
    row = problem.data
    truth = (row.get("reward_model") or row).get("ground_truth")
    return {
        "data_source": row.get("data_source"),
        "solution_str": solution,
        "ground_truth": _gold(problem) if truth in (None, "") else truth,
        "extra_info": row.get("extra_info"),
    }
