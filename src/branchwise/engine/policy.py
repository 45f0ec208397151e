"""The torch back end's policy: all draws in flight advance together, one token a step."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from branchwise.engine.runner import Runner
from branchwise.engine.sampling import sample_tokens
from branchwise.engine.trie import Cursor, Meter
from branchwise.search.node import Node, Step
from branchwise.search.requests import Draw, Sample
from branchwise.tasks.format import Codec, Ending

MAX_ROWS = 2048
MAX_LOGITS = {"cpu": 1 << 24, "cuda": 1 << 27}  # rows × vocabulary in one step


@dataclass(slots=True)
class _Order:
    """One Sample request."""

    owner: Any
    until: str
    unfinished: int
    results: list[list[Step]] = field(default_factory=list)


@dataclass(slots=True)
class _Row:
    """One draw in flight. Positions count from the start of the prompt."""

    order: _Order
    draw: Draw
    cursor: Cursor
    steps: list[Step]
    step_start: int  # where the step began, perhaps in the parent
    emitted: int  # where the tokens begin that are in no Step yet
    drawn: int = 0
    logprob: float = 0.0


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
        order = _Order(owner, request.until, len(request.draws))
        prefixes = {parent: parent.tokens() for parent in {draw.parent for draw in request.draws}}
        for draw in request.draws:
            tokens = prefixes[draw.parent].copy()
            steps: list[Step] = []
            order.results.append(steps)
            step_start = len(tokens) - draw.parent.open_tokens
            self._rows.append(
                _Row(order, draw, Cursor(tokens, meter), steps, step_start, len(tokens))
            )

    def step(self) -> list[tuple[Any, list[list[Step]]]]:
        """Draw one token for each running row. Returns the requests that this completes."""
        running, waiting = self._rows[: self._row_limit], self._rows[self._row_limit :]
        logits = self.runner.logits([row.cursor for row in running])[:, 0]
        tokens = self._sample(running, logits)
        logprobs = logits.gather(1, tokens[:, None])[:, 0] - logits.logsumexp(dim=-1)

        going_on, completed = [], []
        for row, token, logprob in zip(running, tokens.tolist(), logprobs.tolist(), strict=True):
            if not self._append(row, token, logprob):
                going_on.append(row)
                continue
            row.order.unfinished -= 1
            if not row.order.unfinished:
                completed.append((row.order.owner, row.order.results))
        self._rows = going_on + waiting

        # Rows that do not fit in the cache together would evict each other at every token.
        if self.runner.overflowed:
            self._row_limit = max(1, len(running) * 2 // 3)
        else:
            self._row_limit = min(self._max_rows, self._row_limit + (len(going_on) < len(running)))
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

    def _sample(self, rows: list[_Row], logits: torch.Tensor) -> torch.Tensor:
        keys = np.array([row.draw.key for row in rows], dtype=np.uint64)
        positions = np.array([row.drawn for row in rows], dtype=np.uint64)
        by_sampling = defaultdict(list)
        for index, row in enumerate(rows):
            by_sampling[row.draw.sampling].append(index)
        tokens = torch.empty(len(rows), dtype=torch.long, device=logits.device)
        for sampling, indices in by_sampling.items():
            part = indices if len(by_sampling) > 1 else slice(None)  # a slice copies nothing
            tokens[part] = sample_tokens(logits[part], sampling, keys[part], positions[part])
        return tokens

    def _append(self, row: _Row, token: int, logprob: float) -> bool:
        """Add a token to a row, and say whether the row is done."""
        tokens, until = row.cursor.tokens, row.order.until
        tokens.append(token)
        row.drawn += 1
        row.logprob += logprob
        ending = self.codec.ending(tokens, row.step_start)
        if ending is Ending.OPEN and row.drawn < row.draw.max_tokens:
            return False
        row.step_start = len(tokens)
        done = ending is Ending.SOLUTION or row.drawn == row.draw.max_tokens or until == "step"
        if done or until == "solution":
            row.steps.append(self._step(tuple(tokens[row.emitted :]), row.logprob, ending))
            row.emitted, row.logprob = len(tokens), 0.0
        return done

    def _step(self, tokens: tuple[int, ...], logprob: float, ending: Ending) -> Step:
        closed, finished = ending is not Ending.OPEN, ending is Ending.SOLUTION
        return Step(tokens, self.codec.text(tokens), logprob, closed, finished)
