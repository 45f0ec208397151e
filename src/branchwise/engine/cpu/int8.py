"""Linear layers in 8-bit integers.

Each row of weights and each token has a scale of its own. A few activations are hundreds of times
as large as the rest, and would leave those no precision. So both sides are first rotated by the
same Hadamard matrix, which leaves their product as it was and spreads an outlier over many
channels (QuaRot, Ashkboos et al. 2024).
"""

from collections.abc import Sequence

import torch

from branchwise.engine.cpu import products, simd
from branchwise.engine.cpu.linear import USUAL_ROWS, has_onednn
from branchwise.engine.cpu.products import OFFSET, PANEL, ROTATED_TOGETHER
from branchwise.engine.matrices import Matrix

# Without VNNI two products are summed in 16 bits, which whole bytes would overflow.
LARGEST_WEIGHT = 127 if simd.HAS_VNNI else 63


def quantised(
    parts: Sequence[torch.Tensor], largest: int, offset: int, spare: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """The parts' rows, rotated, as bytes to which `offset` is added, and each one's scale.

    So many `spare` rows follow them, which hold anything.
    """
    count, width = sum(rows.shape[0] for rows in parts) + spare, parts[0].shape[1]
    integers = torch.empty(count, width + -width % ROTATED_TOGETHER, dtype=torch.uint8)
    scales, start = torch.empty(count, dtype=torch.float32), 0
    for rows in parts:
        rows = (rows if rows.dtype is torch.bfloat16 else rows.float()).contiguous()
        products.quantise(rows, largest, offset, integers, scales, start)
        start += rows.shape[0]
    return integers, scales


class PanelProduct:
    """Unsigned bytes, less OFFSET, times `weights`, with the scales of both."""

    def __init__(self, weights: torch.Tensor, scales: torch.Tensor) -> None:
        """`weights` fill whole panels. They are rearranged in place."""
        self._panels = weights.view(torch.int32).view(len(weights) // PANEL, -1, PANEL)
        products.pack(self._panels, starts := self._panels.new_empty(len(weights)))
        self._arrays = self._panels.numpy(), starts.numpy(), scales.numpy()

    def __call__(self, x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        output = scales.new_empty(x.shape[0], len(self._arrays[1]))
        products.multiply(x.numpy().view("int32"), scales, *self._arrays, output)
        return output

    def weights(self) -> torch.Tensor:
        return self._panels.mT.flatten(0, 1).contiguous().view(torch.int8)


class OneDnnProduct:
    """The same, for Arm, and for processors with matrix units that only oneDNN drives."""

    def __init__(self, weights: torch.Tensor, scales: torch.Tensor) -> None:
        self._packed = torch.ops.onednn.qlinear_prepack(weights, [USUAL_ROWS, weights.shape[1]])
        starts = -OFFSET * weights.sum(dim=1, dtype=torch.int32).float()
        one, zero = scales.new_ones(1), scales.new_zeros(1, dtype=torch.int64)
        self._arguments, self._scales = (1.0, 0, self._packed, one, zero, starts, 1.0, 0), scales

    def __call__(self, x: torch.Tensor, scales: torch.Tensor) -> torch.Tensor:
        output: torch.Tensor = torch.ops.onednn.qlinear_pointwise.default(
            x, *self._arguments, torch.float32, "none", [], ""
        )
        return output.mul_(scales[:, None]).mul_(self._scales)

    def weights(self) -> torch.Tensor:
        weights: torch.Tensor = self._packed.to_dense().T
        return weights


class Int8Matrix(Matrix):
    def __init__(
        self, weight: torch.Tensor, bias: torch.Tensor | None, *more: torch.Tensor
    ) -> None:
        self._outputs, self._width = sum(map(len, [weight, *more])), weight.shape[1]
        integers, self._scales = quantised(
            [weight, *more], LARGEST_WEIGHT, 0, spare=-self._outputs % PANEL
        )
        self._scales[self._outputs :] = 0
        self.bias = None if bias is None else bias.float()
        is_ours = simd.HAS_AVX2 and not (simd.HAS_AMX and has_onednn())
        product = PanelProduct if is_ours else OneDnnProduct
        self._product = product(integers.view(torch.int8), self._scales)

    @classmethod
    def joined(cls, weights: Sequence[torch.Tensor], bias: torch.Tensor | None) -> Matrix:
        """With no joined copy, whose fresh memory would take longer than the rounding does."""
        return cls(weights[0], bias, *weights[1:])

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        if x.ndim != 2:
            return self(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], -1)
        output = self._product(*quantised([x], 127, OFFSET))
        if output.shape[1] > self._outputs:
            output = output[:, : self._outputs].contiguous()
        return output if self.bias is None else output.add_(self.bias)

    def dense(self) -> torch.Tensor:
        from scipy.linalg import hadamard

        rotation = torch.tensor(hadamard(ROTATED_TOGETHER)).float() / ROTATED_TOGETHER**0.5
        rotated = self._product.weights() * self._scales[:, None]
        padded = (rotated.unflatten(1, (-1, ROTATED_TOGETHER)) @ rotation).flatten(1)
        return padded[: self._outputs, : self._width]
