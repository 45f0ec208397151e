"""Large linear layers through oneDNN. On AMD CPUs torch's default, MKL, reaches far less."""

from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

LEAST_WEIGHTS = 1 << 16  # below that, the cost of the call outweighs the gain
USUAL_ROWS = 32


def use_onednn(model: Any) -> None:
    """For inference only: the operator has no gradient, and the weights are rearranged for it."""
    if not torch.backends.mkldnn.is_available():
        return
    for module in model.modules():
        # A forward of its own is ours already, or a hook of a device map.
        if type(module) not in (torch.nn.Linear, Conv1D) or "forward" in vars(module):
            continue
        weight = module.weight
        if weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= LEAST_WEIGHTS:
            weight = weight.detach().T if type(module) is Conv1D else weight.detach()
            if not getattr(model, "shares_weights", False):
                # Or oneDNN rearranges them at each call, which in decoding costs a third of it.
                weight = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), USUAL_ROWS)
                blank = torch.tensor(torch.nan).expand_as(module.weight)  # takes no memory
                module.weight = torch.nn.Parameter(blank, requires_grad=False)
            module.forward = partial(_linear, weight, module.bias)


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output
