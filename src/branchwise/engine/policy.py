"""The torch back end's policy: all draws in flight advance together, one token a step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch

from branchwise.engine.runner import Runner
from branchwise.engine.sampling import sample_tokens
from branchwise.engine.trie import Cursor, Meter
from branchwise.search.node import Node, Step
from branchwise.search.requests import Sample, Sampling
from branchwise.tasks.format import Codec, Ending

MAX_ROWS = 2048
MAX_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}  # rows × vocabulary in one step

Pick = tuple[int, float]  # a token, and its log-probability


@dataclass(slots=True)
class _Order:
    """One Sample request."""

    owner: Any
    request: Sample
    results: dict[int, list[Step]] = field(default_factory=dict)  # by the draw's number


@dataclass(slots=True)
class _Row:
    """One sequence in flight: the draws of a request that have agreed on every token so far.

    Positions count from the start of the prompt.
    """

    order: _Order
    draws: list[int]  # their numbers in the request
    cursor: Cursor
    sampling: Sampling
    max_tokens: int
    step_start: int  # where the step began, perhaps in the parent
    emitted: int  # where the tokens begin that are in no Step yet
    steps: tuple[Step, ...] = ()
    drawn: int = 0
    logprob: float = 0.0

    def split(self, picks: Iterator[Pick]) -> list[tuple["_Row", Pick]]:
        """Take a pick for each draw. Draws that disagree go on as rows of their own."""
        if len(self.draws) == 1:
            return [(self, next(picks))]
        parties = defaultdict(list)
        for draw, pick in zip(self.draws, picks, strict=False):
            parties[pick].append(draw)
        (first, self.draws), *others = parties.items()
        forks = [(replace(self, draws=ds, cursor=self.cursor.fork()), pick) for pick, ds in others]
        return [(self, first), *forks]


class Policy:
    def __init__(self, runner: Runner, codec: Codec) -> None:
        self.runner = runner
        self.codec = codec
        self._rows: list[_Row] = []
        most_logits = MAX_LOGITS.get(runner.device.type, MAX_LOGITS["cpu"])
        self._max_rows = max(1, min(MAX_ROWS, most_logits // runner.model.config.vocab_size))
        self._row_limit = self._max_rows

    @property
    def busy(self) -> bool:
        return bool(self._rows)

    def in_flight(self) -> Iterator[list[int]]:
        return (row.cursor.tokens for row in self._rows)

    def cancel(self) -> None:
        self._rows = []

    def submit(self, owner: Any, request: Sample, meter: Meter) -> None:
        order, alike = _Order(owner, request), defaultdict(list)
        for number, draw in enumerate(request.draws):
            alike[draw.parent, draw.sampling, draw.max_tokens].append(number)
        for (parent, sampling, max_tokens), draws in alike.items():
            cursor = Cursor(parent.tokens(), meter)
            end = len(cursor.tokens)
            self._rows.append(
                _Row(order, draws, cursor, sampling, max_tokens, end - parent.open_tokens, end)
            )

    def step(self) -> list[tuple[Any, list[list[Step]]]]:
        """Draw one token for each running row. Returns the requests that this completes."""
        running, waiting = self._rows[: self._row_limit], self._rows[self._row_limit :]
        picks = self._sample(running, self.runner.logits([row.cursor for row in running])[:, 0])
        parts = [part for row in running for part in row.split(picks)]

        going_on, completed = [], []
        for row, (token, logprob) in parts:
            if not self._append(row, token, logprob):
                going_on.append(row)
                continue
            order = row.order
            order.results |= {draw: list(row.steps) for draw in row.draws}
            if len(order.results) == len(order.request.draws):
                completed.append((order.owner, [order.results[n] for n in sorted(order.results)]))
        self._rows = going_on + waiting

        # Rows that do not fit in the cache together would evict each other at every token.
        if self.runner.overflowed:
            self._row_limit = max(1, len(running) * 2 // 3)
        else:
            self._row_limit = min(self._max_rows, self._row_limit + (len(going_on) < len(parts)))
        return completed

    def top_tokens(self, wanted: Sequence[tuple[Node, int, Meter]]) -> list[list[Step]]:
        broods = []
        for start in range(0, len(wanted), self._max_rows):
            batch = wanted[start : start + self._max_rows]
            cursors = [Cursor(node.tokens(), meter) for node, _, meter in batch]
            logprobs = self.runner.logits(cursors)[:, 0].log_softmax(dim=-1)
            top = logprobs.topk(min(max(count for _, count, _ in batch), logprobs.shape[1]))
            for (node, count, _), cursor, tokens, values in zip(
                batch, cursors, top.indices.tolist(), top.values.tolist(), strict=True
            ):
                open_step = cursor.tokens[len(cursor.tokens) - node.open_tokens :]
                broods.append(
                    [
                        self._step((token,), logprob, self.codec.ending([*open_step, token], 0))
                        for token, logprob in zip(tokens[:count], values, strict=False)
                    ]
                )
        return broods

    def likelihoods(
        self, wanted: Sequence[tuple[Sequence[int], Sequence[int], Meter]]
    ) -> list[list[float]]:
        """The log-probability of each token of each continuation, after its prefix."""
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

    def _sample(self, rows: list[_Row], logits: torch.Tensor) -> Iterator[Pick]:
        """A pick for each draw of each row, in order."""
        keys = np.array([r.order.request.draws[n].key for r in rows for n in r.draws], np.uint64)
        row_of = np.repeat(np.arange(len(rows)), [len(row.draws) for row in rows])
        positions = np.array([row.drawn for row in rows], dtype=np.uint64)[row_of]
        by_sampling = defaultdict(list)
        for index, row in enumerate(rows):
            by_sampling[row.sampling].append(index)
        tokens = torch.empty(len(keys), dtype=torch.long, device=logits.device)
        for sampling, indices in by_sampling.items():
            own = np.flatnonzero(np.isin(row_of, indices))
            part = logits[indices] if len(by_sampling) > 1 else logits
            within = np.searchsorted(indices, row_of[own])
            tokens[own] = sample_tokens(part, sampling, keys[own], positions[own], within)
        logprobs = logits[row_of, tokens] - logits.logsumexp(dim=-1)[row_of]
        return zip(tokens.tolist(), logprobs.tolist(), strict=True)

    def _append(self, row: _Row, token: int, logprob: float) -> bool:
        """Add a token to a row, and say whether the row is done."""
        tokens, until = row.cursor.tokens, row.order.request.until
        tokens.append(token)
        row.drawn += 1
        row.logprob += logprob
        ending = self.codec.ending(tokens, row.step_start)
        if ending is Ending.OPEN and row.drawn < row.max_tokens:
            return False
        row.step_start = len(tokens)
        done = ending is Ending.SOLUTION or row.drawn == row.max_tokens or until == "step"
        if done or until == "solution":
            row.steps += (self._step(tuple(tokens[row.emitted :]), row.logprob, ending),)
            row.emitted, row.logprob = len(tokens), 0.0
        return done

    def _step(self, tokens: tuple[int, ...], logprob: float, ending: Ending) -> Step:
        closed, finished = ending is not Ending.OPEN, ending is Ending.SOLUTION
        return Step(tokens, self.codec.text(tokens), logprob, closed, finished)
