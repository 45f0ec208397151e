"""How sure a policy was along paths, from the likeliest tokens that came with each drawn one."""

import functools
import itertools
import math
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from branchwise.verifiers.features import TOP_TOKENS

REMEMBERED = 1 << 20  # entries, of a token or a step each
MEASURES = ("confidence", "self_certainty")
LEAST_TAIL = 1e-7  # of the probability, as rounding may leave the unlisted tokens none


def marked(mark: int, token: int) -> int:
    """A hash of a sequence, from that of all but its last token."""
    return hash((mark, token))


def mark_of(tokens: Iterable[int]) -> int:
    return functools.reduce(marked, tokens, 0)


def marks_of(tokens: Iterable[int]) -> list[int]:
    """Of every beginning of a sequence, by its length."""
    return [*itertools.accumulate(tokens, marked, initial=0)]


def certainty_from_top(logprobs: Sequence[float], vocabulary: int) -> float:
    """A lower bound on self-certainty: the unlisted tokens count as equally likely."""
    unlisted = vocabulary - len(logprobs)
    tail = max(1 - sum(map(math.exp, logprobs)), LEAST_TAIL)
    total = sum(logprobs) + (unlisted and unlisted * math.log(tail / unlisted))
    return -total / vocabulary - math.log(vocabulary)


class Tops:
    """By the mark of a path, the measures of its last few tokens: a chat route's are not ours."""

    def __init__(self, vocabulary: int) -> None:
        """`vocabulary` is 0 where it is not known, and there is then no self-certainty."""
        self._vocabulary = vocabulary
        self._known: OrderedDict[int, tuple[int, array[float]]] = OrderedDict()

    def keep(self, mark: int, tokens: int, tops: Iterable[Iterable[float]]) -> None:
        """`tops` has the log-probabilities of the likeliest tokens at each position."""
        measures = array("f")
        for top in (sorted(own, reverse=True)[:TOP_TOKENS] for own in tops):
            if len(top) > 1:  # of the token that ends a text, a server may name no rivals
                certainty = self._vocabulary and certainty_from_top(top, self._vocabulary)
                measures.extend([-sum(top) / len(top), certainty])
        self._known[mark] = tokens, measures
        self._known.move_to_end(mark)

    def along(
        self, marks: Sequence[int], start: int, measure: str
    ) -> tuple[list[float], list[int]]:
        """That of a path's tokens from `start` on, and the positions that have none."""
        found: list[float] = []
        missing, end = [], len(marks) - 1
        while end > start:
            tokens, own = self._known.get(marks[end], (0, array("f")))
            found += reversed(own[MEASURES.index(measure) :: len(MEASURES)])
            missing += [] if tokens else [end - 1]
            end -= tokens or 1
        return found[::-1], missing

    def trim(self) -> None:
        while len(self._known) > REMEMBERED:
            self._known.popitem(last=False)
