"""The prefix cache: a model run so that each distinct token prefix is forwarded once.

A slot holds one token's keys and values in every layer, and its final hidden state. The hidden
state is what lets a cached prefix be sampled from or scored again without any forward pass.
For a probe, a slot also keeps some middle layers' states and a forecast of the next token.
"""

import itertools
import math
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from branchwise.engine import attention
from branchwise.engine.blocks import fuse_blocks
from branchwise.engine.cpu.blocks import fused_pools
from branchwise.engine.cpu.tuning import tune
from branchwise.engine.passes import Passes
from branchwise.engine.runner import FORECASTS_AT_ONCE, TOKENS_A_FORWARD, Runner
from branchwise.engine.sampling import rows_at_once
from branchwise.engine.sending import sent
from branchwise.engine.survey import empty_pools, logits_of
from branchwise.engine.trie import Cursor, TokenTrie
from branchwise.models.loading import text_config
from branchwise.runtime.process import return_free_memory
from branchwise.verifiers.features import Forecast, Trace

# Dead entries stay until the pool is full, so a pool far above the need is memory wasted.
FIRST_POOL_BYTES, FIRST_POOL_SLOTS = 64 << 20, 1 << 14
GPU_FIRST_POOLS = 64  # there, a pool that grows has its graphs recorded again
HEADROOM = 1.5  # of a grown pool over its live entries
KEPT_SHARE = 0.75  # of the budget, after an eviction; the rest pays for the cost of sweeping
# Positions. A GPU is waited for once a batch, and a CPU is fastest with one path in its own cache.
TRACED_AT_ONCE = {"cuda": 1 << 14}
MAX_PATH_ENTRIES = 1 << 23  # tokens × longest prefix in one forward pass


class CachedRunner(Runner):
    _pending: list[attention.Pending]
    _pending_tokens: list[int]

    def __init__(self, model: Any, budget_bytes: int, int8: bool = False) -> None:
        """Raises Unfit for a model that it cannot serve."""
        super().__init__(model, int8)
        # Under a device map, each layer's keys and values stay beside its weights.
        # Blocks that are to be fused need no trial, which would read every weight as it is stored.
        self._pools = (int8 and fused_pools(model)) or empty_pools(model)
        if int8:  # beside its rounding, that of half precision is nothing
            self._pools = [pool.bfloat16() for pool in self._pools]
        size, dtype = text_config(model).hidden_size, torch.float32 if int8 else model.dtype
        self._hidden = torch.empty(0, size, dtype=dtype, device=self.device)
        pools = [*self._pools, self._hidden]
        self.slot_bytes = sum(math.prod(pool.shape[1:]) * pool.itemsize for pool in pools)
        self.passes = Passes(self._pools, self.device)
        self._budget = max(1, budget_bytes // self.slot_bytes)
        self._layers: list[int] = []
        self._kept: list[torch.Tensor] = []  # once tapped: the layers' states, and a Forecast
        self.trie = TokenTrie()
        self.adopt(model)
        first = min(max(FIRST_POOL_BYTES // self.slot_bytes, 1), FIRST_POOL_SLOTS)
        self._grow(min(self._budget, first * (GPU_FIRST_POOLS if self._hidden.is_cuda else 1)))

    def adopt(self, model: Any) -> None:
        attention.use_trie_attention(model)
        # Joined matrices may not fit into the memory that their parts give back.
        size = sum(weight.nbytes for weight in model.parameters())
        if self.passes.is_on_one_gpu and 2 * size < torch.cuda.mem_get_info(self.device)[0]:
            fuse_blocks(model)
        tune(model, self.int8, fuse=True)
        self.passes.graphs.clear()  # which hold the addresses of the weights
        super().adopt(model)

    def logits(self, cursors: Sequence[Cursor], last: int = 1) -> torch.Tensor:
        logits = logits_of(self.model, self.hidden(cursors, last))
        if self.tapped:
            # Where there was too little room, some sequences have been evicted again.
            rows = [row for row, cursor in enumerate(cursors) if not self.trie.follow(cursor)]
            slots = sent([one for row in rows for one in cursors[row].slots[-last:]], self.device)
            kept = logits if len(rows) == len(cursors) else logits[rows]
            self._remember(slots, kept.flatten(0, 1))
        return logits

    def prefill(self, cursor: Cursor) -> None:
        self.hidden([cursor])

    def knows(self, cursor: Cursor) -> bool:
        return not self.trie.follow(cursor)

    def do_without(self, fast_path: str) -> None:
        self.passes.fast_paths = [one for one in self.passes.fast_paths if one != fast_path]

    def tap(self, layers: Sequence[int]) -> None:
        if self.tapped and {*layers} <= {*self._layers}:
            return
        budget_bytes = self._budget * self.slot_bytes
        self.slot_bytes -= sum(pool[0].nbytes for pool in self._kept)
        self.tapped, self._layers = True, sorted({*self._layers, *layers})
        slots, size = self._hidden.shape
        blank = Forecast.of(torch.zeros(1, text_config(self.model).vocab_size, device=self.device))
        self._kept = [
            self._hidden.new_empty(slots, len(self._layers), size),
            *(part.new_empty(slots, *part.shape[1:]) for part in blank),
        ]
        self.slot_bytes += sum(pool[0].nbytes for pool in self._kept)
        self._budget = max(1, budget_bytes // self.slot_bytes)
        self.passes.graphs.clear()  # which give no states of these layers
        self.clear()

    def traces(
        self, cursors: Sequence[Cursor], starts: Sequence[int], layers: Sequence[int]
    ) -> Iterator[Trace]:
        if not cursors:
            return
        self.hidden(cursors)  # whatever is not cached, in one batch
        paths = [*zip(cursors, starts, strict=True)]
        longest = max(len(cursor.tokens) - start for cursor, start in paths)
        size = 1 if self.overflowed else max(1, TRACED_AT_ONCE.get(self.device.type, 1) // longest)
        for first in range(0, len(paths), size):
            yield self._trace(paths[first : first + size], layers)

    def _trace(self, paths: Sequence[tuple[Cursor, int]], layers: Sequence[int]) -> Trace:
        if evicted := [cursor for cursor, _ in paths if self.trie.follow(cursor)]:
            self.hidden(evicted)  # it had to make room for a later path
        rows = [cursor.slots[start:] for cursor, start in paths]
        longest = max(lengths := [*map(len, rows)])
        slots = sent([row + row[-1:] * (longest - len(row)) for row in rows], self.device)
        states, *forecast = self._kept
        # Nothing was drawn from these positions: the text was sampled elsewhere.
        if len(unread := slots[Forecast(*forecast).certainty[slots].isnan()]):
            for part in unread.unique().split(FORECASTS_AT_ONCE):
                self._remember(part, logits_of(self.model, self._hidden[part]))
        columns = [self._layers.index(layer) for layer in layers]
        found = Forecast(*(pool[slots] for pool in forecast))
        return Trace(states[slots][:, :, columns], found, lengths)

    def _keep_states(self, slots: torch.Tensor, seen: list[torch.Tensor]) -> None:
        states, *forecast = self._kept
        states[slots] = self._stacked(seen, len(slots)).to(states.dtype)
        Forecast(*forecast).certainty[slots] = torch.nan  # until logits are asked for

    def _remember(self, slots: torch.Tensor, logits: torch.Tensor) -> None:
        size = rows_at_once(logits)
        for own, rows in zip(slots.split(size), logits.split(size), strict=True):
            for pool, part in zip(self._kept[1:], Forecast.of(rows.float()), strict=True):
                pool[own] = part.to(self.device)

    def hidden(self, cursors: Sequence[Cursor], last: int = 1) -> torch.Tensor:
        trie, outputs, wanted = self.trie, [], array("i")
        longest = max(len(cursor.tokens) for cursor in cursors)
        batch = max(1, min(TOKENS_A_FORWARD, MAX_PATH_ENTRIES // longest))
        if self.passes.needs_no_mask:
            batch = TOKENS_A_FORWARD
        self.overflowed = False
        for cursor in cursors:
            if (missing := trie.follow(cursor)) > trie.free:
                # Read what is ready before its slots can be given away.
                outputs.append(self._read(wanted))
                wanted = array("i")
                self._make_room(cursor, cursors, missing)
                missing = trie.follow(cursor)
            cursor.meter.tokens += missing
            while missing:
                start, count = len(cursor.slots), min(missing, batch - len(self._pending_tokens))
                trie.insert(cursor, count)
                self._pending.append(attention.Pending(cursor.slots, start, start + count))
                self._pending_tokens += cursor.tokens[start : start + count]
                missing -= count
                if len(self._pending_tokens) == batch:
                    self._forward_pending()
            wanted += cursor.slots[-last:]
        outputs.append(self._read(wanted))
        return torch.cat(outputs).view(len(cursors), last, -1)

    def _read(self, slots: "array[int]") -> torch.Tensor:
        self._forward_pending()
        return self._hidden[sent(slots, self.device)]

    def _forward_pending(self) -> None:
        if not self._pending:
            return
        written, (hidden, *seen) = self.passes.run(self._pass, self._pending, self._pending_tokens)
        self._hidden[written] = hidden.to(self.device)
        if self.tapped:
            self._keep_states(written, seen)
        self._pending, self._pending_tokens = [], []

    def _pass(
        self, tokens: torch.Tensor, positions: torch.Tensor, layout: attention.Layout
    ) -> list[torch.Tensor]:
        # A caller's autocast would hand the kernels other types than they expect.
        with self._watching(self._layers) as seen, torch.autocast("cpu", enabled=False):
            output = self.model.base_model(
                input_ids=tokens[None], position_ids=positions[None], use_cache=False, layout=layout
            )
        return [output.last_hidden_state[0], *seen]

    def _make_room(self, cursor: Cursor, cursors: Sequence[Cursor], missing: int) -> None:
        """Free pruned branches and ended problems; then grow; and only at the budget, evict."""
        in_use = [cursor.tokens, *(other.tokens for other in cursors)]
        most = int(KEPT_SHARE * self._budget) - missing
        self.overflowed |= self.trie.sweep(itertools.chain(in_use, self.live()), most) < len(in_use)
        self.crowded |= self.reads_paths and self.trie.used >= most
        needed = self.trie.used + missing
        # A single sequence always gets room, whatever the budget.
        self._grow(max(min(int(HEADROOM * needed), self._budget), needed))

    def _grow(self, capacity: int) -> None:
        if capacity <= self.trie.capacity:
            return

        def grown(pool: torch.Tensor) -> torch.Tensor:
            larger = pool.new_empty(capacity, *pool.shape[1:])
            larger[: len(pool)] = pool
            return larger

        for layer, pool in enumerate(self._pools):  # one at a time, to keep the peak low
            self._pools[layer] = grown(pool)
        self._hidden, *self._kept = map(grown, [self._hidden, *self._kept])
        self.trie.grow(capacity)
        # The smaller pools leave holes that no larger one fits.
        return_free_memory()
        torch.cuda.empty_cache()

    def clear(self) -> None:
        """Forget everything, as after an interrupted forward pass or a change of weights."""
        capacity, self.trie = self.trie.capacity, TokenTrie()
        self.trie.grow(capacity)
        self._pending, self._pending_tokens = [], []
