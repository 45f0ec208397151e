"""Attention in one Triton kernel, which reads the pool through the slot tables and copies nothing.

A program takes one key head and a tile: a few tokens of one sequence, each with all the query heads
that share that key head. It goes through the keys with a running softmax, as FlashAttention does.
Where the tiles are too few to fill the device, several programs share a long sequence's keys.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from branchwise.engine.attention import Scoring
from branchwise.engine.sending import sent
from branchwise.engine.slot_tables import Run, TableLayout

LEAST_SIDE = 16  # of a matrix product
MOST_ROWS, MOST_KEYS, NO_WINDOW = 64, 64, 1 << 30
# More queries than these bytes spill out of the registers, and more keys out of shared memory.
QUERY_BYTES, KEY_BYTES = 16 << 10, 16 << 10
PROGRAMS, LEAST_KEYS_A_PART = 256, 256  # the first fill a large GPU


@triton.jit(do_not_specialize=["tokens"])
def attend_tile(
    queries: tl.tensor,  # (tokens, heads, SIZE)
    pool: tl.tensor,
    outputs: tl.tensor,  # (parts, tokens, heads, SIZE)
    totals: tl.tensor,  # (parts, tokens, heads): the logarithm of each part's weights
    table: tl.tensor,
    tiles: tl.tensor,  # a Run for each
    sinks: tl.tensor,
    token_stride: tl.tensor,  # of the queries
    tokens: tl.tensor,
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
    PARTED: tl.constexpr,
) -> None:
    tile, key_head = tiles + 4 * tl.program_id(0), tl.program_id(1)
    part, parts = tl.program_id(2), tl.num_programs(2)
    row, position = tl.load(tile), tl.load(tile + 1).to(tl.int32)
    first, length = tl.load(tile + 2), tl.load(tile + 3).to(tl.int32)
    token = tl.arange(0, ROWS) // GROUPS
    head = key_head * GROUPS + tl.arange(0, ROWS) % GROUPS
    channel = tl.arange(0, WIDTH)[None, :]
    places = ((first + token) * token_stride + head * SIZE)[:, None] + channel
    is_real = (token < length)[:, None] & (channel < SIZE)
    query = tl.load(queries + places, mask=is_real, other=0.0)

    # A finite floor, as a row may see none of the first keys, and infinity less itself is NaN.
    highest = tl.full([ROWS], -1e30, tl.float32)
    total = tl.zeros([ROWS], tl.float32)
    if SINKING:
        highest = tl.load(sinks + head).to(tl.float32)
        total += 1 / parts
    weighted = tl.zeros([ROWS, WIDTH], tl.float32)
    earliest = tl.maximum(position + 1 - window, 0)
    for start in range(earliest + part * KEYS, position + length, parts * KEYS):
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
    total = tl.maximum(total, 1e-30)
    own = (part * tokens + first + token) * KEY_HEADS * GROUPS + head
    output = (weighted / total[:, None]).to(outputs.dtype.element_ty)
    tl.store(outputs + own[:, None] * SIZE + channel, output, mask=is_real)
    if PARTED:
        tl.store(totals + own, highest + tl.log(total), mask=token < length)


class TileShape(NamedTuple):
    rows: int
    keys: int
    width: int
    warps: int


def tile_shape(groups: int, longest: int, size: int, itemsize: int) -> TileShape:
    """For runs of at most `longest` tokens, and heads of that size."""
    width = max(LEAST_SIDE, triton.next_power_of_2(size))
    rows = min(groups * longest, MOST_ROWS, QUERY_BYTES // (width * itemsize))
    # Products in float32 do not run on the tensor cores, and hold far more in registers.
    keys, warps = (MOST_KEYS, 4) if itemsize == 2 else (MOST_KEYS // 2, 8)
    keys = min(keys, KEY_BYTES // (width * itemsize))
    rows = triton.next_power_of_2(max(rows, groups, LEAST_SIDE))
    return TileShape(rows, max(keys, LEAST_SIDE), width, warps)


class KernelLayout(TableLayout):
    def __init__(self, *given: Any, tiles: torch.Tensor | None = None) -> None:
        """`tiles` are the runs on the device already, if each is one token."""
        super().__init__(*given)
        self._given = tiles
        self._longest = max((run.length for run in self.runs), default=1)
        self._tiles: dict[int, torch.Tensor] = {}

    def attend(self, query: torch.Tensor, pool: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        queries = query.transpose(0, 1).to(pool.dtype)
        (tokens, heads, size), key_heads = queries.shape, pool.shape[2]
        queries = queries if queries[0].is_contiguous() else queries.contiguous()
        groups, width = heads // key_heads, self.table.shape[1]
        shape = tile_shape(groups, self._longest, size, pool.itemsize)
        tiles = self._tiled(shape.rows // groups) if self._given is None else self._given
        # A graph cannot know its sequences' lengths, so the table's width stands for them.
        parts = max(1, min(PROGRAMS // (len(tiles) * key_heads), width // LEAST_KEYS_A_PART - 1))
        outputs = queries.new_empty(parts, tokens, heads, size)
        totals = queries.new_empty(parts, tokens, heads, dtype=torch.float32)
        attend_tile[len(tiles), key_heads, parts](
            *(queries, pool, outputs, totals, self.table, tiles),
            queries if scoring.sinks is None else scoring.sinks,
            *(queries.stride(0), tokens, width),
            *(scoring.window or NO_WINDOW, scoring.scale, scoring.cap or 1.0),
            *(key_heads, groups, size, shape.rows, shape.keys, shape.width),
            CAPPED=scoring.cap is not None,
            SINKING=scoring.sinks is not None,
            PARTED=parts > 1,
            num_warps=shape.warps,
        )
        if parts == 1:
            return outputs[0]
        return (outputs * totals.softmax(dim=0)[..., None]).sum(dim=0).to(pool.dtype)

    def _tiled(self, tokens: int) -> torch.Tensor:
        if tokens not in self._tiles:
            self._tiles[tokens] = sent(_cut(self.runs, tokens), self.table.device)
        return self._tiles[tokens]


def _cut(runs: Sequence[Run], most: int) -> list[Run]:
    return [
        Run(run.row, run.position + at, run.first + at, min(most, run.length - at))
        for run in runs
        for at in range(0, run.length, most)
    ]
