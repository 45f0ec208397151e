"""Countdown: combine some numbers with + - * / to make a target, as in `3 7 12 25 -> 46`."""

import math
import random
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar

from branchwise.errors import InputError
from branchwise.tasks.format import StepFormat
from branchwise.tasks.number_games import (
    ExpressionGrader,
    Numbers,
    narrate,
    random_game,
    spaced,
    wins,
)
from branchwise.tasks.problem import Problem
from branchwise.tasks.task import Task

SIZES = range(3, 7)  # of a puzzle's numbers
MOST_SOLVED = 5  # numbers; with more, listing every solution takes too long
TARGETS, LARGEST = range(10, 100), 200  # of generated puzzles, and of any result on the way


def puzzle_of(question: str) -> tuple[Numbers, int]:
    """Its numbers in order, and its target, which is the last number in the question."""
    found = re.findall(r"(?<![\w.])-?\d+(?:\.\d+)?", question)
    if len(found) - 1 not in SIZES or not all(n.isdigit() and len(n) < 10 for n in found):
        raise InputError(
            f"a Countdown puzzle is {SIZES[0]} to {SIZES[-1]} whole numbers and then the target, "
            f"not {question!r:.80}"
        )
    return tuple(sorted(map(int, found[:-1]))), int(found[-1])


class CountdownGrader(ExpressionGrader):
    def puzzle(self, question: str) -> tuple[Numbers, int]:
        return puzzle_of(question)


class Countdown(Task):
    grader = CountdownGrader()
    format = StepFormat(prompt="{question}\n", final="The answer is", chat=False)
    question_columns = (*Task.question_columns, "puzzles", "puzzle")
    search_defaults: ClassVar[Mapping[str, Any]] = {
        "depth": 6,
        "step_tokens": 48,
        "max_tokens": 160,
    }

    def __init__(self, puzzles: int = 10_000, numbers: int = 4, cards: int = 35) -> None:
        """So many generated `puzzles` each have `numbers` from 1 to `cards`."""
        if not (SIZES[0] <= numbers <= MOST_SOLVED and 10 <= cards <= 100):
            raise InputError(
                f"numbers goes from {SIZES[0]} to {MOST_SOLVED}, and cards from 10 to 100"
            )
        if not 0 < puzzles <= (most := math.comb(cards + numbers - 1, numbers) // 2):
            raise InputError(f"with these numbers and cards, puzzles goes from 1 to {most:,}")
        self.puzzles, self.numbers, self.cards = puzzles, numbers, cards

    def problem(self, problem: Problem) -> Problem:
        numbers, target = puzzle_of(problem.question)
        return replace(problem, question=f"{spaced(numbers)} -> {target}", gold=str(target))

    def generate(self) -> list[Problem]:
        """Each has numbers of its own, so no two splits share any set of them."""
        rng, targets = random.Random(0), dict[Numbers, int]()
        while len(targets) < self.puzzles:
            hand = tuple(sorted(rng.choices(range(1, self.cards + 1), k=self.numbers)))
            if (target := random_game(hand, LARGEST, rng)[-1][-1]) in TARGETS:
                targets.setdefault(hand, target)
        puzzles = ((f"{spaced(hand)} -> {target}", target) for hand, target in targets.items())
        return [Problem(puzzle, str(target), id=puzzle) for puzzle, target in puzzles]

    def demonstrations(self, problem: Problem) -> list[str]:
        hand, target = puzzle_of(problem.question)
        games = wins(hand, target, LARGEST) if len(hand) <= MOST_SOLVED else []
        return [narrate(hand, moves) for moves in games]
