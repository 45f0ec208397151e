"""Large linear layers through oneDNN. On AMD CPUs torch's default, MKL, reaches far less."""

from functools import partial
from typing import Any

import torch
from transformers.pytorch_utils import Conv1D

LEAST_WEIGHTS = 1 << 16  # below that, the cost of the call outweighs the gain


def use_onednn(model: Any) -> None:
    """For inference only: the operator has no gradient."""
    if not torch.backends.mkldnn.is_available():
        return
    for module in model.modules():
        if type(module) not in (torch.nn.Linear, Conv1D) or hasattr(module, "_hf_hook"):
            continue
        weight = module.weight
        if weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= LEAST_WEIGHTS:
            weight = weight.detach().T if type(module) is Conv1D else weight.detach()
            module.forward = partial(_linear, weight, module.bias)


def _linear(weight: torch.Tensor, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    output: torch.Tensor = torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")
    return output
