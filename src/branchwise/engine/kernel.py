"""Attention in one Triton kernel, which reads the pool through the slot tables and copies nothing.

A program takes one key head and a tile: a few tokens of one sequence, each with all the query heads
that share that key head. It goes through the keys with a running softmax, as FlashAttention does.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from branchwise.engine.attention import Scoring
from branchwise.engine.slot_tables import Run, TableLayout

LEAST_SIDE = 16  # of a matrix product
PREFILL_ROWS, KEYS_AT_ONCE, NO_WINDOW = 64, 32, 1 << 30


@triton.jit
def attend_tile(
    queries: tl.tensor,  # (tokens, heads, SIZE), as the outputs are
    pool: tl.tensor,
    outputs: tl.tensor,
    table: tl.tensor,
    tiles: tl.tensor,  # a Run for each
    sinks: tl.tensor,
    table_width: tl.tensor,
    window: tl.tensor,
    scale: tl.tensor,
    cap: tl.tensor,
    KEY_HEADS: tl.constexpr,
    GROUPS: tl.constexpr,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    WIDTH: tl.constexpr,  # SIZE, rounded up to a power of two
    CAPPED: tl.constexpr,
    SINKING: tl.constexpr,
) -> None:
    tile, key_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    row, position = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    first, length = tl.load(tile + 2), tl.load(tile + 3).to(tl.int32)
    token = tl.arange(0, ROWS) // GROUPS
    head = key_head * GROUPS + tl.arange(0, ROWS) % GROUPS
    channel = tl.arange(0, WIDTH)[None, :]
    places = ((first + token) * KEY_HEADS * GROUPS + head)[:, None] * SIZE + channel
    is_real = (token < length)[:, None] & (channel < SIZE)
    query = tl.load(queries + places, mask=is_real, other=0.0)

    # A finite floor, as a row may see none of the first keys, and infinity less itself is NaN.
    highest = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if SINKING:
        highest = tl.load(sinks + head).to(tl.float32)
        total += 1
    weighted = tl.zeros([ROWS, WIDTH], tl.float32)
    for start in range(tl.maximum(position + 1 - window, 0), position + length, KEYS):
        at = start + tl.arange(0, KEYS)
        exists = at < position + length
        slot = tl.load(table + row * table_width + at, mask=exists, other=0).to(tl.int64)
        entries = pool + (slot[:, None] * 2 * KEY_HEADS + key_head) * SIZE + channel
        wanted = exists[:, None] & (channel < SIZE)
        key = tl.load(entries, mask=wanted, other=0.0)
        value = tl.load(entries + KEY_HEADS * SIZE, mask=wanted, other=0.0)
        scores = tl.dot(query, tl.trans(key), input_precision="ieee") * scale
        if CAPPED:
            scores = cap - 2 * cap / (1 + tl.exp(2 * scores / cap))  # cap × tanh(scores / cap)
        distance = (position + token)[:, None] - at[None, :]
        scores = tl.where((distance >= 0) & (distance < window), scores, -float("inf"))
        higher = tl.maximum(highest, tl.max(scores, 1))
        weights, fading = tl.exp(scores - higher[:, None]), tl.exp(highest - higher)
        added = tl.dot(weights.to(value.dtype), value, input_precision="ieee")
        weighted = weighted * fading[:, None] + added
        total, highest = total * fading + tl.sum(weights, 1), higher
    output = weighted / tl.maximum(total, 1e-30)[:, None]
    tl.store(outputs + places, output.to(outputs.dtype.element_ty), mask=is_real)


class KernelLayout(TableLayout):
    def __init__(self, *given: Any, tiles: torch.Tensor | None = None) -> None:
        """`tiles` are the runs on the device already, if each is one token."""
        super().__init__(*given)
        self._given = tiles
        self._longest = max((run.length for run in self.runs), default=1)
        self._tiles: dict[int, torch.Tensor] = {}

    def attend(self, query: torch.Tensor, pool: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        queries = query.transpose(0, 1).to(pool.dtype).contiguous()
        key_heads, size = pool.shape[2:]
        groups, outputs = len(query) // key_heads, torch.empty_like(queries)
        wanted = max(groups, min(groups * self._longest, PREFILL_ROWS))
        rows = max(LEAST_SIDE, triton.next_power_of_2(wanted))
        tiles = self._tiled(rows // groups) if self._given is None else self._given
        attend_tile[len(tiles), key_heads](
            *(queries, pool, outputs, self.table, tiles),
            queries if scoring.sinks is None else scoring.sinks,
            *(self.table.shape[1], scoring.window or NO_WINDOW, scoring.scale, scoring.cap or 1.0),
            *(key_heads, groups, size, rows, KEYS_AT_ONCE),
            WIDTH=max(LEAST_SIDE, triton.next_power_of_2(size)),
            CAPPED=scoring.cap is not None,
            SINKING=scoring.sinks is not None,
        )
        return outputs

    def _tiled(self, tokens: int) -> torch.Tensor:
        if tokens not in self._tiles:
            self._tiles[tokens] = torch.tensor(_cut(self.runs, tokens), device=self.table.device)
        return self._tiles[tokens]


def _cut(runs: Sequence[Run], most: int) -> list[Run]:
    return [
        Run(run.row, run.position + at, run.first + at, min(most, run.length - at))
        for run in runs
        for at in range(0, run.length, most)
    ]
