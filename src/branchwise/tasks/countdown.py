"""Countdown: combine some numbers with + - * / to make a target, as in `3 7 12 25 -> 46`."""

import math
import random
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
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

SIZES = range(3, 7)  # of a puzzle's numbers
MOST_SOLVED = 5  # numbers; with more, listing every solution takes too long
TARGETS, LARGEST = range(10, 100), 200  # of generated puzzles, and of any result on the way
MISSES = (*range(-10, 0), *range(1, 11))  # how far a practice game ends from its target


def puzzle_of(question: str) -> tuple[Numbers, int]:
    """Its numbers in order, and its target, which is the last number in the question."""
    found = re.findall(r"(?<![\w.])-?\d+(?:\.\d+)?", question)
    if len(found) - 1 not in SIZES or not all(n.isdigit() and len(n) < 10 for n in found):
        raise InputError(
            f"a Countdown puzzle is {SIZES[0]} to {SIZES[-1]} whole numbers and then the target, "
            f"not {question!r:.80}"
        )
    return tuple(sorted(map(int, found[:-1]))), int(found[-1])


def narrate(hand: Numbers, moves: list[Move], target: int) -> str:
    """Tersely, as each space costs a token: `7+3=10 with 12 25`, and so on."""
    left, expression = played(hand, moves)
    lines = [
        f"{a}{operator}{b}={result}" + (f" with {spaced(others)}" if others else "")
        for (a, operator, b, result), (*others, _) in zip(moves, left, strict=True)
    ]
    outcome = "answer" if left[-1] == (target,) else "nearest"
    return "\n".join([*lines, f"The {outcome} is {expression.replace(' ', '')}"])


def _plain_wins(hand: Numbers, target: int) -> list[list[Move]]:
    """With the larger number first, so that a search does not draw one move in two spellings."""
    games = wins(hand, target, LARGEST)
    return [moves for moves in games if all(a >= b for a, _, b, _ in moves)]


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
            targets.setdefault(*self._deal(rng))
        puzzles = ((f"{spaced(hand)} -> {target}", target) for hand, target in targets.items())
        return [Problem(puzzle, str(target), id=puzzle) for puzzle, target in puzzles]

    def demonstrations(self, problem: Problem) -> list[str]:
        hand, target = puzzle_of(problem.question)
        games = _plain_wins(hand, target) if len(hand) <= MOST_SOLVED else []
        return [narrate(hand, moves, target) for moves in games]

    def practice(self, held_out: Collection[str], rng: random.Random) -> Iterator[Problem]:
        """Near misses, as a model that sees only wins ends on the target whatever its sums give."""
        held_hands = {puzzle_of(question)[0] for question in held_out}
        while True:
            hand, result = self._deal(rng)
            if hand not in held_hands and (target := result + rng.choice(MISSES)) in TARGETS:
                game = narrate(hand, rng.choice(_plain_wins(hand, result)), target)
                yield Problem(f"{spaced(hand)} -> {target}", solutions=(game,))

    def _deal(self, rng: random.Random) -> tuple[Numbers, int]:
        """Some numbers, and a target that they can make."""
        while True:
            hand = tuple(sorted(rng.choices(range(1, self.cards + 1), k=self.numbers)))
            if (target := random_game(hand, LARGEST, rng)[-1][-1]) in TARGETS:
                return hand, target
