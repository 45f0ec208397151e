"""The index of the prefix cache: one slot for each distinct token prefix. No tensors here."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_TOKEN_BITS = 24
_ROOT = -1


@dataclass(slots=True)
class Meter:
    """Token positions computed on behalf of one problem."""

    tokens: int = 0


class Cursor:
    """A token sequence that may grow, and remembers how far the trie has been walked for it."""

    __slots__ = ("meter", "slots", "sweeps", "tokens")

    def __init__(self, tokens: list[int], meter: Meter) -> None:
        self.tokens = tokens
        self.meter = meter
        self.slots = array("i")
        self.sweeps = -1

    def fork(self) -> "Cursor":
        twin = Cursor(self.tokens.copy(), self.meter)
        twin.slots, twin.sweeps = self.slots[:], self.sweeps
        return twin


class TokenTrie:
    def __init__(self) -> None:
        self.capacity = 0
        self._edges: dict[int, int] = {}  # (parent slot, token) as one integer -> slot
        self._free: list[int] = []
        self._sweeps = 0

    @property
    def used(self) -> int:
        return len(self._edges)

    @property
    def free(self) -> int:
        return len(self._free)

    def grow(self, capacity: int) -> None:
        self._free[:0] = range(capacity - 1, self.capacity - 1, -1)
        self.capacity = capacity

    def follow(self, cursor: Cursor) -> int:
        """Advance the cursor over what is cached. Returns how many tokens are not."""
        if cursor.sweeps != self._sweeps:  # its slots may have gone to others since
            cursor.sweeps, cursor.slots = self._sweeps, array("i")
        slots, edges = cursor.slots, self._edges
        parent = slots[-1] if slots else _ROOT
        for token in cursor.tokens[len(slots) :]:
            parent = edges.get(parent << _TOKEN_BITS | token, _ROOT)
            if parent == _ROOT:
                break
            slots.append(parent)
        return len(cursor.tokens) - len(slots)

    def insert(self, cursor: Cursor, count: int) -> None:
        """Give slots to the next `count` tokens of a cursor that has just been followed."""
        slots = cursor.slots
        parent = slots[-1] if slots else _ROOT
        for token in cursor.tokens[len(slots) : len(slots) + count]:
            slot = self._edges[parent << _TOKEN_BITS | token] = self._free.pop()
            slots.append(parent := slot)

    def sweep(self, wanted: Iterable[Sequence[int]], most: int) -> int:
        """Free every slot but those on the `wanted` sequences. Returns how many of those fitted.

        The first sequence is always kept; once `most` slots are, the rest are evicted.
        """
        edges, fitted = self._edges, 0
        kept: dict[int, int] = {}
        for sequence in wanted:
            parent = _ROOT
            for token in sequence:
                edge = parent << _TOKEN_BITS | token
                if edge not in edges or (fitted and len(kept) >= most and edge not in kept):
                    break
                parent = kept[edge] = edges[edge]
            if fitted and len(kept) >= most:
                break
            fitted += 1
        self._free += [slot for edge, slot in edges.items() if edge not in kept]
        self._edges = kept
        self._sweeps += 1
        return fitted
