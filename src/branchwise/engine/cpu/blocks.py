"""The fused block in float32, with its small steps in C."""

from typing import Any

import torch

from branchwise.engine.blocks import FusedBlock
from branchwise.engine.cpu.native import call, library

WIDEST_VECTOR = 16  # floats


class NativeBlock(FusedBlock):
    @classmethod
    def fits(cls, module: Any) -> bool:
        return (
            super().fits(module)
            and module.mlp.intermediate_size % WIDEST_VECTOR == 0
            and library() is not None
        )

    def normed(self, x: torch.Tensor, norm: Any) -> torch.Tensor:
        x, width, weight = x.contiguous(), x.shape[-1], norm.weight.float()
        output = torch.empty_like(x)
        call("rms_norm", x, weight, output, x.numel() // width, width, norm.variance_epsilon)
        return output

    def rotate(
        self, projected: torch.Tensor, heads: int, cosines: torch.Tensor, sines: torch.Tensor
    ) -> None:
        angles = cosines.contiguous(), sines.contiguous()
        call("rotate", projected, *angles, *projected.shape[:2], heads, self.size)

    def gated(self, both: torch.Tensor) -> torch.Tensor:
        gated = both.new_empty(len(both), both.shape[1] // 2)
        call("swiglu", both, gated, *gated.shape)
        return gated


def fused_pools(model: Any) -> list[torch.Tensor] | None:
    """An empty pool of keys and values for each block, if all of them can be fused."""
    blocks = getattr(model.base_model, "layers", ())
    is_on_cpu = all(weight.is_cpu for weight in model.parameters())
    if not (blocks and is_on_cpu and all(map(NativeBlock.fits, blocks))):
        return None
    heads = model.config.num_key_value_heads
    return [torch.empty(0, 2, heads, block.self_attn.head_dim) for block in blocks]
