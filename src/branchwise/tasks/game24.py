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
from branchwise.tasks import arithmetic
from branchwise.tasks.format import StepFormat
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.problem import Problem
from branchwise.tasks.task import Task

TARGET = 24
MOST_CARDS = 30  # every hand is solved, and their number grows with the fourth power

Numbers = tuple[int, ...]
Move = tuple[int, str, int, int]  # a, operator, b, result


class Game24Grader(Grader):
    """Only the final expression is judged: it uses each number once, and is exactly 24."""

    def read(self, text: str, boxed: bool) -> str | None:
        sides = [arithmetic.find(side) for side in text.split("=")]
        # "24 = 4 * 6" and "4 * 6 = 24" say the same.
        return next((side for side in sides if side and not side.isdigit()), sides[0])

    def implied(self, solution: str) -> str | None:
        return self.read(solution.strip().rpartition("\n")[2], boxed=False)

    def equivalent(self, gold: str, answer: str) -> bool:
        """The same expression but for order and brackets.

        Grouping by value would gather all right answers, and so let a solver judge the vote.
        """
        return _shape(gold) == _shape(answer)

    def vote_key(self, answer: str) -> str:
        return _shape(answer)

    def is_correct(self, problem: Problem, answer: str) -> bool:
        expression = arithmetic.parse(answer)
        return (
            expression is not None
            and sorted(arithmetic.leaves(expression)) == list(numbers_of(problem.question))
            and arithmetic.evaluate(expression) == TARGET
        )


@functools.lru_cache(maxsize=1 << 14)
def _shape(answer: str) -> str:
    expression = arithmetic.parse(answer)
    return answer if expression is None else arithmetic.canonical(expression)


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
        question = _spaced(numbers_of(problem.question))
        return replace(problem, question=question, gold=str(TARGET))

    def generate(self) -> list[Problem]:
        puzzles = [_spaced(hand) for hand in self.hands if solvable(hand)]
        return [Problem(puzzle, str(TARGET), id=puzzle) for puzzle in puzzles]

    def demonstrations(self, problem: Problem) -> list[str]:
        hand = numbers_of(problem.question)
        return [narrate(hand, moves) for moves in _wins(hand, self.largest)]

    def practice(self, held_out: Collection[str], rng: random.Random) -> Iterator[Problem]:
        """Legal games that end on any number, which teach arithmetic and honest bookkeeping."""
        hands = [hand for hand in self.hands if _spaced(hand) not in held_out]
        while True:
            numbers = hand = rng.choice(hands)
            moves = []
            while len(numbers) > 1:
                moves.append(rng.choice(_legal_moves(numbers, self.largest)))
                numbers = _after(numbers, moves[-1])
            yield Problem(_spaced(hand), solutions=(narrate(hand, moves),))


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


@functools.cache
def _legal_moves(numbers: Numbers, largest: int) -> list[Move]:
    moves = []
    for a, b in itertools.permutations(numbers, 2):
        moves += [(a, "+", b, a + b), (a, "-", b, a - b), (a, "*", b, a * b)]
        if b and a % b == 0:
            moves.append((a, "/", b, a // b))
    return [move for move in moves if 0 <= move[3] <= largest]


@functools.cache
def _wins(numbers: Numbers, largest: int) -> list[list[Move]]:
    if len(numbers) == 1:
        return [[]] if numbers[0] == TARGET else []
    moves = dict.fromkeys(_legal_moves(numbers, largest))
    return [[move, *rest] for move in moves for rest in _wins(_after(numbers, move), largest)]


def _after(numbers: Numbers, move: Move) -> Numbers:
    a, _, b, result = move
    left = list(numbers)
    left.remove(a)
    left.remove(b)
    return (*left, result)


def narrate(hand: Numbers, moves: list[Move]) -> str:
    """A game in TS-LLM's step format, with each result last among the numbers left."""
    numbers, expressions, lines = list(hand), [str(n) for n in hand], []
    for a, operator, b, result in moves:
        operands = []
        for operand in (a, b):
            operands.append(expressions.pop(numbers.index(operand)))
            numbers.remove(operand)
        numbers.append(result)
        expressions.append(f"({operands[0]} {operator} {operands[1]})")
        lines.append(f"{a} {operator} {b} = {result} (left: {_spaced(numbers)})")
    return "\n".join([*lines, f"The answer is {expressions[0][1:-1]} = {numbers[0]}"])


def _spaced(numbers: Collection[int]) -> str:
    return " ".join(map(str, numbers))
