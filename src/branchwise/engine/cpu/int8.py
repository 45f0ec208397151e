"""Linear layers in 8-bit integers.

Each row of weights and each token has a scale of its own. A few activations are hundreds of times
as large as the rest, and would leave those no precision. So both sides are first rotated by the
same Hadamard matrix, which leaves their product as it was and spreads an outlier over many
channels (QuaRot, Ashkboos et al. 2024).
"""

import functools
import math

import torch

from branchwise.engine.cpu.linear import USUAL_ROWS
from branchwise.engine.cpu.native import call, library
from branchwise.engine.matrices import Matrix

ROTATED_TOGETHER = 64  # channels
OFFSET = 128  # oneDNN is fastest on activations without a sign
ROWS_AT_ONCE = 256  # of the weights, whose wider copies then stay in the processor's cache
PANEL = 16  # outputs, as in kernels.c


def has_vnni() -> bool:
    """Whether the processor sums products of bytes in 32 bits, and in one instruction."""
    return any(map(torch.cpu.get_capabilities().get, ["avx512_vnni", "avx_vnni"]))


@functools.cache
def _rotation(size: int) -> torch.Tensor:
    from scipy.linalg import hadamard

    return torch.tensor(hadamard(size) / math.sqrt(size), dtype=torch.float32, device="cpu")


def rotated(rows: torch.Tensor) -> torch.Tensor:
    """A Hadamard rotation, which is its own inverse."""
    parts = math.gcd(rows.shape[1], ROTATED_TOGETHER)
    return (_rotation(parts) @ rows.float().reshape(len(rows), parts, -1)).view(rows.shape)


def quantised(rows: torch.Tensor, largest: int = 127) -> tuple[torch.Tensor, torch.Tensor]:
    """The rotated rows as bytes, to which OFFSET is added, and each one's scale."""
    if largest == 127 and library():
        rows, (count, width) = rows.float().contiguous(), rows.shape
        integers = rows.new_empty(count, width, dtype=torch.uint8)
        scales = rows.new_empty(count)
        call("quantise", rows, integers, scales, count, width, math.gcd(width, ROTATED_TOGETHER))
        return integers, scales
    scales = (rows := rotated(rows)).abs().amax(dim=1).clamp_(min=1e-30) / largest
    return (rows / scales[:, None]).round_().add_(OFFSET).to(torch.uint8), scales


class OneDnnProduct:
    """The exact sums of unsigned bytes times `weights`, plus `bias`."""

    def __init__(self, weights: torch.Tensor, bias: torch.Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(weights, [USUAL_ROWS, weights.shape[1]])
        scale, zero = bias.new_ones(1), bias.new_zeros(1, dtype=torch.int64)
        self._arguments = (1.0, 0, self._packed, scale, zero, bias, 1.0, 0)

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = torch.ops.onednn.qlinear_pointwise.default(
            x, *self._arguments, torch.float32, "none", [], ""
        )
        return output

    def weights(self) -> torch.Tensor:
        weights: torch.Tensor = self._packed.to_dense().T
        return weights


class PanelProduct:
    """The same sums. With only AVX2, oneDNN is half as fast on the few rows of a decoding step."""

    @staticmethod
    def suits(outputs: int, width: int) -> bool:
        is_older = not has_vnni() and not torch.cpu.get_capabilities().get("avx512_f")
        fits = outputs % PANEL == 0 and width % 4 == 0
        return is_older and fits and hasattr(library(), "multiply")

    def __init__(self, weights: torch.Tensor, bias: torch.Tensor) -> None:
        panels = weights.reshape(len(weights) // PANEL, PANEL, -1, 4)
        self._panels, self._bias = panels.transpose(1, 2).contiguous(), bias

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        output = self._bias.new_empty(len(x), len(self._bias))
        call("multiply", x, self._panels, self._bias, output, *x.shape, len(self._bias))
        return output

    def weights(self) -> torch.Tensor:
        return self._panels.transpose(1, 2).reshape(len(self._bias), -1)


class Int8Matrix(Matrix):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        # Without VNNI two products are summed in 16 bits, which whole bytes would overflow.
        parts = [quantised(rows, 127 if has_vnni() else 63) for rows in weight.split(ROWS_AT_ONCE)]
        unsigned, self._scales = map(torch.cat, zip(*parts, strict=True))
        integers = unsigned.sub_(OFFSET).view(torch.int8)
        self.bias = None if bias is None else bias.float()
        sums = torch.cat([rows.float().sum(dim=1) for rows in integers.split(ROWS_AT_ONCE)])
        product = PanelProduct if PanelProduct.suits(*weight.shape) else OneDnnProduct
        self._product = product(integers, -OFFSET * sums)  # less what the offset adds

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        integers, scales = quantised(x.reshape(-1, x.shape[-1]))
        output = self._product(integers)
        if library():
            call("rescale", output, scales, self._scales, self.bias, *output.shape)
        else:
            output = output * scales[:, None] * self._scales
            output = output if self.bias is None else output + self.bias
        return output.view(*x.shape[:-1], -1)

    def dense(self) -> torch.Tensor:
        return rotated(self._product.weights() * self._scales[:, None])
