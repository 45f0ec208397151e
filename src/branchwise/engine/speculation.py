"""Guessing a sequence's next tokens, to compute them in a pass that has rows to spare.

With few rows, a pass takes as long as reading the weights does. A guess only enters the prefix
cache. If the sampler then draws the guessed token, the next one needs no pass; so a guess changes
when a token is computed, and never which one is drawn.
"""

from collections import OrderedDict
from collections.abc import Sequence

CONTEXTS = (4, 3, 2, 1)  # how many of the last tokens have to match, the best first
# The rough chance that a guess is right, by the length of its match.
CHANCES = {4: 0.8, 3: 0.7, 2: 0.5, 1: 0.3}
LEAST_CHANCE = 0.15  # that a token and all guesses before it are right
REMEMBERED = 1 << 17  # contexts
LATEST = 2048  # tokens of a prompt that are learned


class Speculator:
    """It remembers what last followed each run of a few tokens, in prompts and in samples."""

    def __init__(self) -> None:
        self._next: OrderedDict[tuple[int, ...], int] = OrderedDict()

    def learn(self, tokens: Sequence[int], count: int = LATEST) -> None:
        """From the last `count` tokens."""
        for end in range(max(1, len(tokens) - count), len(tokens)):
            for size in CONTEXTS:
                context = (*tokens[max(0, end - size) : end],)
                self._next[context] = tokens[end]
                self._next.move_to_end(context)
        while len(self._next) > REMEMBERED:
            self._next.popitem(last=False)

    def guesses(self, sequences: Sequence[Sequence[int]], most: int) -> list[list[int]]:
        """A continuation of each sequence: the likeliest `most` tokens in all."""
        chains = [self._chain(tokens, most) for tokens in sequences]
        ranked = sorted(
            ((chance, row) for row, chain in enumerate(chains) for _, chance in chain), reverse=True
        )
        rows = [row for _, row in ranked[:most]]
        return [[t for t, _ in chain[: rows.count(row)]] for row, chain in enumerate(chains)]

    def _chain(self, tokens: Sequence[int], most: int) -> list[tuple[int, float]]:
        tail, chance = (*tokens[-CONTEXTS[0] :],), 1.0
        chain: list[tuple[int, float]] = []
        while len(chain) < most:
            size = next((size for size in CONTEXTS if tail[-size:] in self._next), None)
            if not size or (chance := chance * CHANCES[size]) < LEAST_CHANCE:
                break
            chain.append((token := self._next[tail[-size:]], chance))
            tail = (*tail, token)[-CONTEXTS[0] :]
        return chain
