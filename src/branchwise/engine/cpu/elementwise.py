"""Kernels for what lies between a transformer's products, each in one pass over its data."""

import numpy as np
from numba import float32, int32, prange

from branchwise.engine.cpu.compiling import Array, inlined, kernel
from branchwise.engine.cpu.simd import larger


@inlined
def exp(x: float) -> float:
    """Numba's own is not vectorised. e^x is 2^n e^r for a whole n, and e^r a Taylor series."""
    x = -larger(-larger(x, -87), -87)
    n = np.floor(x * float32(1.44269504) + float32(0.5))
    r, series = x - n * float32(0.69314718), float32(1)
    for term in range(7, 0, -1):
        series = float32(1) + series * r * float32(1 / term)
    return series * np.int32((int32(n) + 127) << 23).view(np.float32)


@kernel
def rms_norm(x: Array, weight: Array, epsilon: float, out: Array) -> None:
    for row in prange(len(x)):
        squares = float32(0)
        for i in range(x.shape[1]):
            squares += x[row, i] * x[row, i]
        scale = float32(1 / np.sqrt(squares / x.shape[1] + epsilon))
        for i in range(x.shape[1]):
            out[row, i] = x[row, i] * scale * weight[i]


@kernel
def swiglu(both: Array, out: Array) -> None:
    """`both` is (rows, 2, width): the gates, and then the values."""
    for row in prange(len(both)):
        for i in range(both.shape[2]):
            out[row, i] = both[row, 0, i] / (float32(1) + exp(-both[row, 0, i])) * both[row, 1, i]


@kernel
def rotate(x: Array, heads: int, cosines: Array, sines: Array) -> None:
    """RoPE, in place, on so many of the first heads. `x` is (rows, heads, 2, half a head)."""
    for row in prange(len(x)):
        for head in range(heads):
            first, second = x[row, head, 0], x[row, head, 1]
            for i in range(len(first)):
                cosine, sine, a, b = cosines[row, i], sines[row, i], first[i], second[i]
                first[i], second[i] = a * cosine - b * sine, b * cosine + a * sine
