"""Kernels that round rows to bytes, and multiply them."""

import numpy as np
from numba import float32, int32, prange

from branchwise.engine.cpu import simd
from branchwise.engine.cpu.compiling import Array, inlined, kernel
from branchwise.engine.cpu.simd import LANES

ROTATED_TOGETHER = 64  # neighbouring channels
OFFSET = 128  # is added to activations, as processors multiply bytes without a sign by signed ones
# A tile's sums fill the registers: so many rows, by so many vectors of outputs.
TILE, VECTORS = 6 if simd.HAS_VNNI else 4, 4 if simd.HAS_AVX512 else 2
PANEL, TILE_VECTORS = VECTORS * LANES, TILE * VECTORS
CACHED_BYTES = 1 << 20  # of rows, which stay in the cache while all the weights pass
LINE = 16  # words of the cache
Arrays = tuple[Array, ...]  # those that `multiply` is given


@inlined
def _round_row(row: Array, largest: int, offset: int, out: Array) -> float:
    rotated, peak = np.empty(len(out), np.float32), float32(1e-30)
    for i in range(len(row)):
        rotated[i] = simd.widened(row[i])
    for i in range(len(row), len(out)):
        rotated[i] = 0
    for i in range(0, len(out), ROTATED_TOGETHER):
        simd.store(rotated, (i,), simd.hadamard(simd.load(rotated, (i,), ROTATED_TOGETHER)))
    for i in range(len(out)):
        peak = simd.larger(peak, abs(rotated[i]))
    stretch = float32(largest) / peak
    for i in range(len(out)):
        out[i] = int32(np.rint(rotated[i] * stretch)) + offset
    return peak / float32(largest * ROTATED_TOGETHER**0.5)


@kernel
def quantise(x: Array, largest: int, offset: int, out: Array, scales: Array, start: int) -> None:
    """Write the rows from `start` on: padded and rotated, as bytes with a scale for each row."""
    for row in prange(len(x)):
        own = start + np.int64(row)
        scales[own] = _round_row(x[row], largest, offset, out[own])


@inlined
def _pack_panel(panel: Array, starts: Array) -> None:
    rows = panel.copy().reshape(PANEL, -1)
    for output in range(PANEL):
        weights, total = rows[output].view(np.int8), int32(0)
        for i in range(len(weights)):
            total = int32(total + weights[i])
        starts[output] = -OFFSET * total
    for first in range(0, len(panel), LINE):
        for output in range(PANEL):
            for i in range(first, first + LINE):
                panel[i, output] = simd.item(rows, (output, i))


@kernel
def pack(panels: Array, starts: Array) -> None:
    """Transpose each panel in place, to (words, PANEL). `starts` take back what OFFSET will add."""
    for panel in prange(len(panels)):
        _pack_panel(panels[panel], starts[panel * PANEL :])


@inlined
def _tile(size: int, first: int, panel: int, share: tuple[int, int], arrays: Arrays) -> None:
    """`size` rows from `first` on, times one panel. The last row stands in for any that lack.

    The next panel is fetched meanwhile: from the first word of `share`, so many at each step.
    """
    (x, row_scales, panels, starts, scales, out), (ahead, pace) = arrays, share
    column, last = panel * PANEL, len(x) - 1
    sums = simd.registers(simd.splat(int32(0)), TILE_VECTORS)
    for row in range(size):
        for at in range(VECTORS):
            sums[row * VECTORS + at] = simd.load(starts, (column + at * LANES,), LANES)
    for i in range(x.shape[1]):
        for line in range(VECTORS if size < TILE else 2):
            simd.prefetch(panels, (panel + 1, 0, ahead + i * pace + min(line * LINE, pace - 1)))
        for row in range(size):
            four = simd.splat(x[min(first + row, last), i])
            for at in range(VECTORS):
                weights = simd.load(panels, (panel, i, at * LANES), LANES)
                sums[row * VECTORS + at] = simd.add_byte_products(
                    sums[row * VECTORS + at], four, weights
                )
    for row in range(size):
        own = min(first + row, last)
        for at in range(VECTORS):
            factors = simd.load(scales, (column + at * LANES,), LANES)
            floats = simd.scaled(sums[row * VECTORS + at], row_scales[own], factors)
            simd.store(out, (own, column + at * LANES), floats)


@inlined
def _panel(start: int, end: int, panel: int, arrays: Arrays) -> None:
    tiles = -(-(end - start) // TILE)
    pace = -(-PANEL // tiles)
    for tile in range(tiles):
        first, share = start + tile * TILE, (tile * pace * arrays[0].shape[1], pace)
        # Each size is a constant, for which the loops are unrolled.
        if end - first > 4:
            _tile(TILE, first, panel, share, arrays)
        elif end - first > 2:
            _tile(4, first, panel, share, arrays)
        else:
            _tile(2, first, panel, share, arrays)


@kernel
def multiply(
    x: Array, row_scales: Array, panels: Array, starts: Array, scales: Array, out: Array
) -> None:
    """The bytes of `x` and of `panels` come four to a word. Their sums are exact."""
    rows = TILE * max(8, CACHED_BYTES // (4 * x.shape[1] * TILE))
    for start in range(0, len(x), rows):
        end = min(start + rows, len(x))
        for panel in prange(len(panels)):
            _panel(start, end, np.int64(panel), (x, row_scales, panels, starts, scales, out))
