"""The fused block in float32, with its small steps as kernels."""

from typing import Any

import torch

from branchwise.engine.blocks import FusedBlock
from branchwise.engine.cpu import elementwise


class NativeBlock(FusedBlock):
    def normed(self, x: torch.Tensor, norm: Any) -> torch.Tensor:
        rows = x.reshape(-1, x.shape[-1]).contiguous()
        output = torch.empty_like(rows)
        elementwise.rms_norm(rows, norm.weight.float(), norm.variance_epsilon, output)
        return output.view(x.shape)

    def rotate(
        self, projected: torch.Tensor, heads: int, cosines: torch.Tensor, sines: torch.Tensor
    ) -> None:
        angles = cosines[0].contiguous(), sines[0].contiguous()
        elementwise.rotate(projected.unflatten(2, (2, -1)), heads, *angles)

    def gated(self, both: torch.Tensor) -> torch.Tensor:
        gated = both.new_empty(len(both), both.shape[1] // 2)
        elementwise.swiglu(both.view(len(both), 2, -1), gated)
        return gated


def fused_pools(model: Any) -> list[torch.Tensor] | None:
    """An empty pool of keys and values for each block, if all of them can be fused."""
    blocks = getattr(model.base_model, "layers", ())
    is_on_cpu = all(weight.is_cpu for weight in model.parameters())
    if not (blocks and is_on_cpu and all(map(NativeBlock.fits, blocks))):
        return None
    heads = model.config.num_key_value_heads
    return [torch.empty(0, 2, heads, block.self_attn.head_dim) for block in blocks]
