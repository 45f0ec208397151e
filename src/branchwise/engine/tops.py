"""The log-probabilities of the likeliest tokens along paths, kept from when those were drawn."""

import functools
import itertools
from array import array
from collections import OrderedDict
from collections.abc import Iterable, Sequence

from branchwise.verifiers.features import TOP_TOKENS

REMEMBERED = 1 << 20  # positions, of about 300 bytes each
Top = Sequence[float]  # at one position, the highest first


def marked(mark: int, token: int) -> int:
    """A hash of a sequence, from that of all but its last token."""
    return hash((mark, token))


def mark_of(tokens: Iterable[int]) -> int:
    return functools.reduce(marked, tokens, 0)


def marks_of(tokens: Iterable[int]) -> list[int]:
    """Of every beginning of a sequence, by its length."""
    return [*itertools.accumulate(tokens, marked, initial=0)]


class Tops:
    """By the mark of a path, those of its last few tokens. A chat route's tokens are not ours."""

    def __init__(self) -> None:
        self._known: OrderedDict[int, tuple[int, list[Top]]] = OrderedDict()
        self._size = 0

    def keep(self, mark: int, tokens: int, tops: Iterable[Iterable[float]]) -> None:
        if mark not in self._known:
            own: list[Top] = [array("f", sorted(top, reverse=True)[:TOP_TOKENS]) for top in tops]
            self._known[mark], self._size = (tokens, own), self._size + len(own)

    def along(self, marks: Sequence[int], start: int) -> tuple[list[Top], list[int]]:
        """Those of a path's tokens from `start` on, and the positions that have none."""
        found: list[Top] = []
        missing, end = [], len(marks) - 1
        while end > start:
            tokens, own = self._known.get(marks[end], (0, []))
            found += reversed(own)
            missing += [] if tokens else [end - 1]
            end -= tokens or 1
        return found[::-1], missing

    def trim(self) -> None:
        while self._size > REMEMBERED and self._known:
            self._size -= len(self._known.popitem(last=False)[1][1])
