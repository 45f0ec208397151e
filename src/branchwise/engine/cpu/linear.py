"""Linear layers whose weights are arranged for oneDNN, which on AMD CPUs is far faster than MKL."""

import functools

import torch

from branchwise.engine.matrices import PlainMatrix

USUAL_ROWS = 32
# The operators that torch does not promise, and that some builds lack.
OPERATORS = {
    "mkldnn": ("_linear_pointwise", "_reorder_linear_weight"),
    "onednn": ("qlinear_prepack", "qlinear_pointwise"),
}


@functools.cache
def has_onednn() -> bool:
    operators = ((getattr(torch.ops, space), n) for space, own in OPERATORS.items() for n in own)
    return torch.backends.mkldnn.is_available() and all(hasattr(*one) for one in operators)


class SharedMatrix(PlainMatrix):
    """Its weights stay as they are, as other models use them too."""

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        linear = torch.ops.mkldnn._linear_pointwise
        output: torch.Tensor = linear(x, self.weight, self.bias, "none", [], "")
        return output


class PackedMatrix(SharedMatrix):
    """Weights arranged once for oneDNN. Arranging them at each call costs a third of decoding."""

    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), USUAL_ROWS)
        super().__init__(packed, bias)
