"""The torch back end: all draws in flight advance together, one token a step.

On a GPU, many draws advance in two halves, so that the device computes one while the host handles
the other's tokens.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch

from branchwise.engine.constraints import Constraints
from branchwise.engine.policy import Completed, Draft, Order, Pick, Policy
from branchwise.engine.runner import Runner
from branchwise.engine.sampling import rows_at_once, sample_tokens
from branchwise.engine.sending import fetched, sent
from branchwise.engine.speculation import Speculator
from branchwise.engine.trie import Cursor, Meter
from branchwise.models.loading import text_config
from branchwise.tasks.format import Codec

MAX_ROWS = 2048
MAX_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 28}  # rows × vocabulary in one step
LEAST_HALVED = {"cuda": 384}  # rows; with fewer, a second pass costs more than it saves


class _Begun(NamedTuple):
    """Rows whose next tokens are being computed."""

    rows: list[Draft]
    picks: list[Callable[[], list[list[Any]]]]  # tokens and their log-probabilities, in parts


class LocalPolicy(Policy):
    def __init__(self, runner: Runner, codec: Codec, free_rows: int = 0) -> None:
        """A pass of fewer rows than `free_rows` is filled up with guesses."""
        super().__init__(codec, runner.context)
        self.free_rows, self._guesser = free_rows, Speculator()
        self.runner = runner
        self.runners = [runner]
        self._rows: list[Draft] = []  # apart from those that are begun
        self._begun = _Begun([], [])
        self._least_halved = LEAST_HALVED.get(runner.device.type, math.inf)
        most_logits = MAX_LOGITS.get(runner.device.type, MAX_LOGITS["cpu"])
        vocabulary = text_config(runner.model).vocab_size
        self._constraints = Constraints(codec, vocabulary)
        self._max_rows = max(1, min(MAX_ROWS, most_logits // vocabulary))
        self._row_limit = self._max_rows

    @property
    def busy(self) -> bool:
        return bool(self._rows or self._begun.rows)

    def in_flight(self) -> Iterator[list[int]]:
        rows = self._begun.rows + self._rows
        yield from (row.cursor.tokens for row in rows)
        if self.runner.tapped:  # draws that wait for their siblings are in no tree yet
            for order in dict.fromkeys(row.order for row in rows):
                yield from order.ended

    def drafts(self, owner: Any) -> list[Draft]:
        return [row for row in self._begun.rows + self._rows if row.order.owner is owner]

    def cancel(self, owners: Collection[Any]) -> None:
        """Any other rows that are begun start their step again, which the cache makes cheap."""
        rows, self._begun = self._begun.rows + self._rows, _Begun([], [])
        self._rows = [row for row in rows if row.order.owner not in owners]

    def submit(self, order: Order) -> None:
        alike = defaultdict(list)
        for number, draw in enumerate(order.request.draws):
            alike[draw.parent, draw.sampling, draw.max_tokens].append(number)
        self._rows += (new := [Draft.of(order, draws) for draws in alike.values()])
        for row in new if len(self._rows) < self.free_rows else ():
            self._guesser.learn(row.cursor.tokens)

    def step(self) -> Completed:
        running, waiting = self._batch()
        total = min(len(running) + len(self._begun.rows), self._row_limit)
        halves = total >= max(self._least_halved, self.free_rows)
        has_spare_rows = not (halves or waiting or self._begun.rows) and total < self.free_rows
        if has_spare_rows:
            running, waiting = self._with_guesses(running)
        elif halves or self._begun.rows:
            count = (total + 1) // 2 if halves else 0
            running, waiting = running[:count], running[count:] + waiting
        ending = self._begin(running)
        if halves or self._begun.rows:
            ending, self._begun = self._begun, ending
        picks = (pick for part in ending.picks for pick in zip(*part(), strict=True))
        parts = [part for row in ending.rows for part in _split(row, picks)]
        going_on, completed = [], []
        for row, (token, logprob) in parts:
            is_done = row.append(self.codec, token, logprob)
            if has_spare_rows:
                self._guesser.learn(row.cursor.tokens, 1)
            if is_done:
                completed += row.deliver()
            else:
                going_on.append(row)
        self._rows = going_on + waiting
        if has_spare_rows:  # neighbours share the reading of their prefix
            self._rows.sort(key=lambda row: row.cursor.tokens)
        # Rows that do not fit in the cache together would evict each other at every token.
        if running and self.runner.overflowed:
            self._row_limit = max(1, (total if halves else len(running)) * 2 // 3)
        else:
            self._row_limit = min(self._max_rows, self._row_limit + (len(going_on) < len(parts)))
        return completed

    def _with_guesses(self, rows: list[Draft]) -> tuple[list[Draft], list[Draft]]:
        """Rows that were guessed right advance alone, as they need no pass. Then all get one."""
        if known := [row for row in rows if self.runner.knows(row.cursor)]:
            return known, [row for row in rows if row not in known]
        spare = self.free_rows - len(rows)
        guesses = self._guesser.guesses([row.cursor.tokens for row in rows], spare)
        cursors = [row.cursor.fork() for row in rows]
        for row, cursor, guess in zip(rows, cursors, guesses, strict=True):
            cursor.tokens += guess[: row.max_tokens - row.drawn - 1]
        self.runner.hidden(cursors)
        return rows, []

    def _batch(self) -> tuple[list[Draft], list[Draft]]:
        """The rows that advance in this step, and those that wait."""
        if self.most_rows is None:
            return self._rows[: self._row_limit], self._rows[self._row_limit :]
        running: list[Draft] = []
        waiting: list[Draft] = []
        taken: Counter[object] = Counter()
        # Where there are too many clients for a share each, the shares shrink.
        clients = len({row.order.owner.client for row in self._rows})
        share = min(self.most_rows, max(1, self._row_limit // clients))
        for row in self._rows:
            taken[client := row.order.owner.client] += 1
            fits = taken[client] <= share and len(running) < self._row_limit
            (running if fits else waiting).append(row)
        return running, waiting

    def likeliest(self, cursors: Sequence[Cursor], count: int) -> list[list[Pick]]:
        picks = []
        for start in range(0, len(cursors), self._max_rows):
            logits = self.runner.logits(cursors[start : start + self._max_rows])[:, 0]
            top = logits.log_softmax(dim=-1).topk(min(count, logits.shape[1]))
            for tokens, logprobs in zip(top.indices.tolist(), top.values.tolist(), strict=True):
                picks.append([*zip(tokens, logprobs, strict=True)])
        return picks

    def likelihoods(
        self, wanted: Sequence[tuple[Sequence[int], Sequence[int], Meter]]
    ) -> list[list[float]]:
        by_length = defaultdict(list)
        for index, (_, continuation, _) in enumerate(wanted):
            by_length[len(continuation)].append(index)
        results: dict[int, list[float]] = {}
        for length, indices in by_length.items():
            size = max(1, self._max_rows // length)
            for start in range(0, len(indices), size):
                batch = [wanted[index] for index in indices[start : start + size]]
                cursors = [Cursor([*prefix, *rest[:-1]], meter) for prefix, rest, meter in batch]
                logprobs = self.runner.logits(cursors, length).log_softmax(dim=-1)
                tokens = torch.tensor([rest for _, rest, _ in batch], device=logprobs.device)
                picked = logprobs.gather(2, tokens[..., None])[..., 0].tolist()
                results.update(zip(indices[start : start + size], picked, strict=True))
        return [results[index] for index in range(len(wanted))]

    def _begin(self, rows: list[Draft]) -> _Begun:
        if not rows:
            return _Begun([], [])
        logits = self.runner.logits([row.cursor for row in rows])[:, 0]
        size = rows_at_once(logits)
        parts = (slice(start, start + size) for start in range(0, len(rows), size))
        return _Begun(rows, [fetched(*self._sample(rows[one], logits[one])) for one in parts])

    def _sample(self, rows: list[Draft], logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """A token for each draw of each row, in order, and its log-probability."""
        logits = self._constraints.applied(rows, logits)
        keys = np.array([r.order.request.draws[n].key for r in rows for n in r.draws], np.uint64)
        row_of = np.repeat(np.arange(len(rows)), [len(row.draws) for row in rows])
        positions = np.array([row.drawn for row in rows], dtype=np.uint64)[row_of]
        samplings = [row.sampling for row in rows]
        if len(kinds := {*samplings}) == 1:
            tokens = sample_tokens(logits, samplings[0], keys, positions, row_of)
        else:
            tokens = torch.empty(len(keys), dtype=torch.long, device=logits.device)
            for kind in kinds:
                alike = np.array([sampling == kind for sampling in samplings])
                own = np.flatnonzero(alike[row_of])
                within = (alike.cumsum() - 1)[row_of[own]]
                part = logits[np.flatnonzero(alike)]
                tokens[own] = sample_tokens(part, kind, keys[own], positions[own], within)
        return tokens, logits.log_softmax(dim=-1)[sent(row_of, logits.device), tokens]


def _split(row: Draft, picks: Iterator[Pick]) -> list[tuple[Draft, Pick]]:
    """Take a pick for each of a row's draws. Draws that disagree go on as rows of their own."""
    if len(row.draws) == 1:
        return [(row, next(picks))]
    parties = defaultdict(list)
    for draw, pick in zip(row.draws, picks, strict=False):
        parties[pick].append(draw)
    first, *others = parties
    forks = [(replace(row, draws=parties[pick], cursor=row.cursor.fork()), pick) for pick in others]
    row.draws = parties[first]
    return [(row, first), *forks]
