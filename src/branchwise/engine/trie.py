"""The index of the prefix cache: one slot for each distinct token prefix. No tensors here."""

from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_TOKEN_BITS = 24
_ROOT = -1
STRIDE = 64  # tokens that a long walk takes in one look-up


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
        self._strides: dict[tuple[int, ...], array[int]] = {}  # (parent slot, *tokens) -> slots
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
        slots, tokens = cursor.slots, cursor.tokens
        if slots and len(tokens) == len(slots) + 1:  # as at each step of decoding
            if (slot := self._edges.get(slots[-1] << _TOKEN_BITS | tokens[-1])) is not None:
                slots.append(slot)
            return int(slot is None)
        # A new cursor takes in strides what an earlier one has walked token by token.
        while len(tokens) - (start := len(slots)) >= STRIDE and not start % STRIDE:
            stride = (slots[-1] if slots else _ROOT, *tokens[start : start + STRIDE])
            if known := self._strides.get(stride):
                slots += known
            elif self._walk(slots, stride[1:]):
                self._strides[stride] = slots[start:]
            else:
                break
        self._walk(slots, tokens[len(slots) :])
        return len(tokens) - len(slots)

    def _walk(self, slots: "array[int]", tokens: Sequence[int]) -> bool:
        """Whether all the tokens are cached."""
        parent, edges = slots[-1] if slots else _ROOT, self._edges
        for token in tokens:
            parent = edges.get(parent << _TOKEN_BITS | token, _ROOT)
            if parent == _ROOT:
                return False
            slots.append(parent)
        return True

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
        strides: dict[tuple[int, ...], int] = {}  # that are kept, each with its last slot
        for sequence in wanted:
            parent, start = _ROOT, 0
            while (stride := (parent, *sequence[start : start + STRIDE])) in strides:
                parent, start = strides[stride], start + STRIDE
            for at in range(start, len(sequence)):
                if not at % STRIDE:
                    stride = (parent, *sequence[at : at + STRIDE])
                token = sequence[at]
                edge = parent << _TOKEN_BITS | token
                if edge not in edges or (fitted and len(kept) >= most and edge not in kept):
                    break
                parent = kept[edge] = edges[edge]
                if at % STRIDE == STRIDE - 1:
                    strides[stride] = parent
            if fitted and len(kept) >= most:
                break
            fitted += 1
        self._free += [slot for edge, slot in edges.items() if edge not in kept]
        self._edges, self._strides = kept, {}
        self._sweeps += 1
        return fitted
