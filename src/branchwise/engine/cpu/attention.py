"""Attention on a CPU that reads the prefix cache in place, with no copy of its keys and no mask.

Each token is computed alone, so its result never depends on the others in the pass. A head's
numbers are read in spans of two vectors, its even and its odd ones, as bfloat16 splits that way.
"""

import functools
from typing import Any

import numpy as np
import torch
from numba import float32, prange

from branchwise.engine.attention import Scoring
from branchwise.engine.cpu import simd
from branchwise.engine.cpu.compiling import Array, as_array, inlined, kernel
from branchwise.engine.cpu.elementwise import exp
from branchwise.engine.cpu.simd import LANES
from branchwise.engine.slot_tables import TableLayout

POOL_DTYPES = (torch.float32, torch.bfloat16)
NO_WINDOW, LOWEST = 1 << 40, -1e30
SPAN, KEYS, BLOCK = 2 * LANES, 4, 16  # keys are scored four at once, and fetched a block ahead
MOST_TOGETHER = LANES // 4  # queries of one key head, whose sums fit into the registers
SUMS = MOST_TOGETHER * KEYS


def can_read(pool: torch.Tensor) -> bool:
    return pool.is_cpu and pool.dtype in POOL_DTYPES and pool.shape[-1] % 2 == 0


class NativeLayout(TableLayout):
    @functools.cached_property
    def _places(self) -> Array:
        """(tokens, 2): each token's row in the table, and its position."""
        places = [(run.row, run.position + at) for run in self.runs for at in range(run.length)]
        return np.array(places, dtype=np.int64)

    def store(self, new: torch.Tensor) -> torch.Tensor:
        pool = next(self.pools)
        # For so few numbers, torch's indexing takes longer than they do.
        as_array(pool)[self._slots.numpy()] = as_array(new.to(pool.dtype))
        return pool

    def attend(self, query: torch.Tensor, pool: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        (heads, tokens, _), key_heads = query.shape, pool.shape[2]
        queries = query.transpose(0, 1).float().contiguous()
        outputs = torch.empty_like(queries)
        sinks = _no_sinks(heads) if scoring.sinks is None else scoring.sinks.float()
        _attend(
            *(queries, pool, self.table, self._places, _together(heads // key_heads), sinks),
            *(scoring.window or NO_WINDOW, float(scoring.scale), float(scoring.cap or 0)),
            min(tokens * key_heads, torch.get_num_threads()),
            outputs,
        )
        return outputs.to(query.dtype)


@functools.cache
def _no_sinks(heads: int) -> Array:
    return np.full(heads, LOWEST, np.float32)


def _together(group: int) -> tuple[int, ...]:
    """An item for each query that shares a reading of keys. To Numba, its length is a constant."""
    readings = -(-group // MOST_TOGETHER)
    return (0,) * -(-group // readings)


@inlined
def _score(
    queries: Array, pool: Array, entries: Array, size: int, together: tuple[int, ...], scores: Array
) -> None:
    """Each query's product with each key. `entries` are where the keys begin in the flat `pool`."""
    sums = simd.registers(simd.splat(float32(0)), SUMS)
    for block in range(0, len(entries) - BLOCK, BLOCK):
        for head in range(len(queries)):
            for first in range(0, queries.shape[1], len(together)):
                for key in range(block, block + BLOCK, KEYS):
                    for at in range(len(together) * KEYS):
                        sums[at] = simd.splat(float32(0))
                    for i in range(0, size, SPAN):
                        for k in range(KEYS):
                            even, odd = _read(pool, entries, key + k, head * size + i, size - i)
                            for q in range(len(together)):
                                own = simd.load(queries, (head, first + q, i), LANES)
                                part = simd.add_product(sums[q * KEYS + k], own, even)
                                own = simd.load(queries, (head, first + q, i + LANES), LANES)
                                sums[q * KEYS + k] = simd.add_product(part, own, odd)
                    for q in range(len(together)):
                        at = q * KEYS
                        four = simd.four_totals(sums[at], sums[at + 1], sums[at + 2], sums[at + 3])
                        simd.store(scores, (head, first + q, key), four)


@inlined
def _read(pool: Array, entries: Array, key: int, offset: int, left: int) -> Any:
    """A span of one entry. The same span of the next block is sent for."""
    simd.prefetch(pool, (simd.item(entries, (key + BLOCK,)) + offset,))
    return simd.load_pairs(pool, (simd.item(entries, (key,)) + offset,), left // 2)


@inlined
def _softmax(scores: Array, count: int, cap: float, sink: float) -> float:
    """In place, of the first `count`. It returns the total, by which they are not yet divided."""
    highest, total, cap = float32(sink), float32(0), float32(cap)
    if cap:
        for i in range(len(scores)):  # tanh
            scores[i] = cap - (cap + cap) / (float32(1) + exp((scores[i] + scores[i]) / cap))
    scores[count:] = LOWEST
    for i in range(len(scores)):
        highest = simd.larger(highest, scores[i])
    for i in range(len(scores)):
        below = scores[i] - highest
        # Smaller weights would make products that underflow, which is slow.
        scores[i] = exp(below) if below > -60 else float32(0)
        total += scores[i]
    return total + exp(sink - highest)


@inlined
def _mix(
    weights: Array, pool: Array, entries: Array, size: int, together: tuple[int, ...], mixed: Array
) -> None:
    """Add the values, each times its weight."""
    sums = simd.registers(simd.splat(float32(0)), SUMS)
    for block in range(0, len(entries) - BLOCK, BLOCK):
        for head in range(len(mixed)):
            for first in range(0, mixed.shape[1], len(together)):
                for i in range(0, size, SPAN):
                    for at in range(2 * len(together)):
                        place = head, first + at // 2, i + at % 2 * LANES
                        sums[at] = simd.load(mixed, place, LANES)
                    for k in range(BLOCK):
                        even, odd = _read(pool, entries, block + k, head * size + i, size - i)
                        for q in range(len(together)):
                            weight = simd.splat(simd.item(weights, (head, first + q, block + k)))
                            sums[2 * q] = simd.add_product(sums[2 * q], weight, even)
                            sums[2 * q + 1] = simd.add_product(sums[2 * q + 1], weight, odd)
                    for at in range(2 * len(together)):
                        simd.store(mixed, (head, first + at // 2, i + at % 2 * LANES), sums[at])


@inlined
def _attend_token(
    query: Array,
    pool: Array,
    path: Array,
    start: int,
    end: int,
    together: tuple[int, ...],
    sinks: Array,
    scale: float,
    cap: float,
    out: Array,
) -> None:
    """For the key heads from `start` to `end`. Everything is padded to whole tiles."""
    (heads, size), count = query.shape, len(path)
    group, padded = heads // pool.shape[2], -(-count // BLOCK) * BLOCK
    shape = end - start, -(-group // len(together)) * len(together)
    flat, entries = pool.reshape(-1), np.empty(padded + BLOCK, np.int64)
    for i in range(len(entries)):
        entries[i] = (path[min(i, count - 1)] * 2 * pool.shape[2] + start) * size
    queries = np.zeros((shape[0], shape[1], -(-size // SPAN) * SPAN), np.float32)
    scores = np.empty((shape[0], shape[1], -(-count // 64) * 64), np.float32)
    mixed, totals = np.zeros_like(queries), np.empty(shape, np.float32)
    for head in range(shape[0]):
        for q in range(group):
            for i in range(0, size, SPAN):
                place = (start + head) * group + q, i
                even, odd = simd.load_pairs(query, place, (size - i) // 2)
                zeros, factor = simd.splat(float32(0)), simd.splat(float32(scale))
                simd.store(queries, (head, q, i), simd.add_product(zeros, even, factor))
                simd.store(queries, (head, q, i + LANES), simd.add_product(zeros, odd, factor))
    _score(queries, flat, entries, size, together, scores)
    for head in range(shape[0]):
        for q in range(group):
            sink = sinks[(start + head) * group + q]
            totals[head, q] = _softmax(scores[head, q], count, cap, sink)
    _mix(scores, flat[pool.shape[2] * size :], entries, size, together, mixed)
    for head in range(shape[0]):
        for q in range(group):
            own, share = out[(start + head) * group + q], float32(1) / totals[head, q]
            for i in range(0, size, SPAN):
                for pair in range(min(LANES, (size - i) // 2)):
                    own[i + 2 * pair] = simd.item(mixed, (head, q, i + pair)) * share
                    own[i + 2 * pair + 1] = simd.item(mixed, (head, q, i + LANES + pair)) * share


@kernel
def _attend(
    queries: Array,
    pool: Array,
    table: Array,
    places: Array,
    together: tuple[int, ...],
    sinks: Array,
    window: int,
    scale: float,
    cap: float,
    threads: int,
    out: Array,
) -> None:
    """`queries` and `out` are (tokens, heads, size), and `pool` is (slots, 2, key heads, size)."""
    key_heads = pool.shape[2]
    parts = min(key_heads, threads) if len(queries) < 2 * threads else 1  # of a token's heads
    for thread in prange(threads):
        for task in range(thread, len(queries) * parts, threads):
            token, part = divmod(task, parts)
            row, length = places[token, 0], places[token, 1] + 1
            start, end = key_heads * part // parts, key_heads * (part + 1) // parts
            path = table[row, max(0, length - window) : length]
            _attend_token(
                queries[token], pool, path, start, end, together, sinks, scale, cap, out[token]
            )
