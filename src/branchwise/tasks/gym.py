"""The generated tasks of reasoning-gym (Stojanovski et al. 2025), judged by their own scorers."""

import functools
from collections.abc import Sequence
from typing import Any

from branchwise.errors import InputError
from branchwise.settings import unknown
from branchwise.tasks.format import StepFormat
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.problem import Problem
from branchwise.tasks.task import Task


class ReasoningGym(Task):
    format = StepFormat(
        prompt="{question}\nThink step by step, and end with the answer in <answer></answer>.\n",
        final="</answer>",
    )

    def __init__(self, dataset: str, size: int = 500, seed: int = 0, **config: Any) -> None:
        try:
            from reasoning_gym.factory import DATASETS, create_dataset
        except ImportError:
            raise InputError("this task needs: pip install 'branchwise[reasoning-gym]'") from None
        if dataset not in DATASETS:
            raise InputError(unknown("reasoning-gym task", dataset, DATASETS))
        try:
            self._entries = create_dataset(dataset, size=size, seed=seed, **config)
        except (TypeError, ValueError, AssertionError) as error:
            raise InputError(f"task.options: {error}") from None
        self.grader = _Scorer(self._entries)

    def generate(self) -> list[Problem]:
        """An entry is stored as its number, since not all that its scorer needs fits in JSON."""
        problems: dict[str, Problem] = {}
        for number, entry in enumerate(self._entries):
            question, gold = entry["question"].strip(), entry["answer"]
            problem = Problem(question, gold and str(gold), str(number), data={"entry": number})
            problems.setdefault(question, problem)
        return [*problems.values()]


class _Scorer(Grader):
    reads_rows = True

    def __init__(self, entries: Any) -> None:
        self._score, self._entry = entries.score_answer, functools.cache(entries.__getitem__)

    def extract(self, solution: str) -> str | None:
        """As it is written, for many answers are grids or lists of moves."""
        from reasoning_gym.utils import extract_answer

        return extract_answer(solution) or super().extract(solution)

    def rewards(
        self,
        problems: Sequence[Problem],
        solutions: Sequence[str],
        verdicts: Sequence[float | None],
    ) -> list[float | None]:
        return [*map(self._reward, problems, solutions)]

    def lack(self, problem: Problem) -> str | None:
        return None if "entry" in problem.data else "reasoning-gym did not generate the problem"

    def _reward(self, problem: Problem, solution: str) -> float | None:
        entry = self._entry(problem.data["entry"])
        if entry["question"].strip() != problem.question:
            raise InputError(f"reasoning-gym now generates another problem {problem.id}")
        return float(self._score(self.extract(solution), entry))
