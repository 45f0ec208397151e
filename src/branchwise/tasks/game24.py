"""The Game of 24: combine four numbers with + - * / to make 24."""

import functools
import itertools
import random
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any, ClassVar

from branchwise.errors import InputError
from branchwise.tasks.format import StepFormat
from branchwise.tasks.number_games import (
    ExpressionGrader,
    Move,
    Numbers,
    played,
    random_game,
    spaced,
    wins,
)
from branchwise.tasks.problem import Problem
from branchwise.tasks.task import Task

TARGET = 24
MOST_CARDS = 30  # every hand is solved, and their number grows with the fourth power


class Game24Grader(ExpressionGrader):
    def puzzle(self, question: str) -> tuple[Numbers, int]:
        return numbers_of(question), TARGET


class Game24(Task):
    grader = Game24Grader()
    format = StepFormat(prompt="{question}\n", final="The answer is")
    question_columns = (*Task.question_columns, "puzzles", "puzzle", "numbers")
    search_defaults: ClassVar[Mapping[str, Any]] = {"depth": 4, "step_tokens": 20, "max_tokens": 64}
    word_pattern = r"The answer is|\(left:|\)\n|\d+|\n|\S"

    def __init__(self, largest: int = 48, cards: int = 13) -> None:
        """Generated games deal from 1 to `cards`, and go through whole numbers up to `largest`."""
        if not 6 <= cards <= min(largest, MOST_CARDS):
            raise InputError(f"cards goes from 6 to {MOST_CARDS}, and cannot exceed largest")
        self.largest = largest
        faces = range(1, cards + 1)
        self.hands: list[Numbers] = [*itertools.combinations_with_replacement(faces, 4)]

    def problem(self, problem: Problem) -> Problem:
        question = spaced(numbers_of(problem.question))
        return replace(problem, question=question, gold=str(TARGET))

    def generate(self) -> list[Problem]:
        puzzles = [spaced(hand) for hand in self.hands if solvable(hand)]
        return [Problem(puzzle, str(TARGET), id=puzzle) for puzzle in puzzles]

    def demonstrations(self, problem: Problem) -> list[str]:
        hand = numbers_of(problem.question)
        return [narrate(hand, moves) for moves in wins(hand, TARGET, self.largest)]

    def practice(self, held_out: Collection[str], rng: random.Random) -> Iterator[Problem]:
        """Legal games that end on any number, which teach arithmetic and honest bookkeeping."""
        hands = [hand for hand in self.hands if spaced(hand) not in held_out]
        while True:
            hand = rng.choice(hands)
            game = narrate(hand, random_game(hand, self.largest, rng))
            yield Problem(spaced(hand), solutions=(game,))


def narrate(hand: Numbers, moves: list[Move]) -> str:
    """A game in TS-LLM's step format."""
    left, expression = played(hand, moves)
    lines = [
        f"{a} {operator} {b} = {result} (left: {spaced(numbers)})"
        for (a, operator, b, result), numbers in zip(moves, left, strict=True)
    ]
    return "\n".join([*lines, f"The answer is {expression} = {left[-1][0]}"])


def numbers_of(question: str) -> Numbers:
    numbers = re.findall(r"-?\d+(?:\.\d+)?", question)
    if len(numbers) != 4 or not all(n.isdigit() and len(n) < 10 for n in numbers):
        raise InputError(f"a Game of 24 puzzle is four whole numbers, not {question!r:.80}")
    return tuple(sorted(map(int, numbers)))


def solvable(hand: Numbers) -> bool:
    """Whether any expression makes 24, fractions on the way included."""
    return any(
        TARGET in _combined(a, b)
        for part, rest in _partitions(hand)
        for a in _reachable(part)
        for b in _reachable(rest)
    )


@functools.cache
def _reachable(numbers: Numbers) -> frozenset[Fraction]:
    if len(numbers) == 1:
        return frozenset([Fraction(numbers[0])])
    return frozenset(
        result
        for part, rest in _partitions(numbers)
        for a in _reachable(part)
        for b in _reachable(rest)
        for result in _combined(a, b)
    )


def _combined(a: Fraction, b: Fraction) -> list[Fraction]:
    return [a + b, a - b, b - a, a * b, *([a / b, b / a] if a and b else [])]


def _partitions(numbers: Numbers) -> Iterator[tuple[Numbers, Numbers]]:
    """Every way to cut the numbers in two, the first staying in the first part."""
    for sides in itertools.product((True, False), repeat=len(numbers) - 1):
        if not all(sides):
            rest = tuple(n for n, first in zip(numbers[1:], sides, strict=True) if not first)
            yield (numbers[0], *itertools.compress(numbers[1:], sides)), rest
