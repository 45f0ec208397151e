"""What the Game of 24 and Countdown share: the moves, how a game is told, and its grading."""

import functools
import itertools
import random
from collections.abc import Collection

from branchwise.tasks import arithmetic
from branchwise.tasks.grading.grader import Grader
from branchwise.tasks.problem import Problem

REMEMBERED = 1 << 17  # positions

Numbers = tuple[int, ...]
Move = tuple[int, str, int, int]  # a, operator, b, result


class ExpressionGrader(Grader):
    """Only the final expression is judged: it uses each number once, and is exactly the target."""

    def puzzle(self, question: str) -> tuple[Numbers, int]:
        """Its numbers in order, and its target."""
        raise NotImplementedError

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
        expression, (numbers, target) = arithmetic.parse(answer), self.puzzle(problem.question)
        return (
            expression is not None
            and sorted(arithmetic.leaves(expression)) == list(numbers)
            and arithmetic.evaluate(expression) == target
        )


@functools.lru_cache(maxsize=1 << 14)
def _shape(answer: str) -> str:
    expression = arithmetic.parse(answer)
    return answer if expression is None else arithmetic.canonical(expression)


@functools.lru_cache(maxsize=REMEMBERED)
def _legal_moves(numbers: Numbers, largest: int) -> list[Move]:
    moves = []
    for a, b in itertools.permutations(numbers, 2):
        moves += [(a, "+", b, a + b), (a, "-", b, a - b), (a, "*", b, a * b)]
        if b and a % b == 0:
            moves.append((a, "/", b, a // b))
    return [move for move in moves if 0 <= move[3] <= largest]


@functools.lru_cache(maxsize=REMEMBERED)
def wins(numbers: Numbers, target: int, largest: int) -> list[list[Move]]:
    if len(numbers) == 1:
        return [[]] if numbers[0] == target else []
    moves = dict.fromkeys(_legal_moves(numbers, largest))
    return [
        [move, *rest] for move in moves for rest in wins(_after(numbers, move), target, largest)
    ]


def random_game(numbers: Numbers, largest: int, rng: random.Random) -> list[Move]:
    moves = []
    while len(numbers) > 1:
        moves.append(rng.choice(_legal_moves(numbers, largest)))
        numbers = _after(numbers, moves[-1])
    return moves


def _after(numbers: Numbers, move: Move) -> Numbers:
    a, _, b, result = move
    left = list(numbers)
    left.remove(a)
    left.remove(b)
    return (*left, result)


def played(hand: Numbers, moves: list[Move]) -> tuple[list[Numbers], str]:
    """The numbers that are left after each move, with its result last, and the whole expression."""
    numbers, expressions, left = list(hand), [str(n) for n in hand], []
    for a, operator, b, result in moves:
        operands = []
        for operand in (a, b):
            operands.append(expressions.pop(numbers.index(operand)))
            numbers.remove(operand)
        numbers.append(result)
        expressions.append(f"({operands[0]} {operator} {operands[1]})")
        left.append(tuple(numbers))
    return left, expressions[0][1:-1]


def spaced(numbers: Collection[int]) -> str:
    return " ".join(map(str, numbers))
