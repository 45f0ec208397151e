"""Choosing a CPU's precision, and rebuilding a model to run fast in it."""

from typing import Any

import torch

from branchwise.engine.blocks import FAMILIES
from branchwise.engine.cpu.blocks import NativeBlock
from branchwise.engine.cpu.int8 import Int8Matrix
from branchwise.engine.cpu.linear import PackedMatrix, SharedMatrix, has_onednn
from branchwise.engine.cpu.simd import HAS_AVX2
from branchwise.engine.matrices import Matrix, PlainMatrix, is_linear, replace_layers
from branchwise.models.loading import has_bfloat16
from branchwise.runtime.process import return_free_memory

LEAST_WEIGHTS = 1 << 16  # of a layer; below that, the cost of oneDNN's call outweighs its gain
LEAST_INT8_WIDTH = 512  # of a model; narrower ones lose more and gain less


def suits_int8(config: Any) -> bool:
    """Whether int8 is known to be the fastest precision here, and to cost little accuracy."""
    is_known = config.model_type in FAMILIES and not hasattr(config, "quantization_config")
    return is_known and config.hidden_size >= LEAST_INT8_WIDTH and HAS_AVX2


def tune(model: Any, int8: bool, fuse: bool) -> None:
    """For inference only. Blocks that are fused run only over the prefix cache."""
    if not all(weight.is_cpu for weight in model.parameters()):
        return
    shared = getattr(model, "shares_weights", False)

    def kind_for(weight: torch.Tensor) -> type[Matrix]:
        dtypes = [torch.float32, *[torch.bfloat16] * has_bfloat16(weight.device)]
        if weight.numel() < LEAST_WEIGHTS:
            return PlainMatrix
        if int8 and (HAS_AVX2 or has_onednn()):
            return Int8Matrix
        if weight.dtype not in dtypes or not has_onednn():
            return PlainMatrix
        return SharedMatrix if shared else PackedMatrix

    def replace_children(parent: Any) -> None:
        for name in [name for name, layer in parent.named_children() if is_linear(layer)]:
            if (kind := kind_for(getattr(parent, name).weight)) is not PlainMatrix:
                replace_layers(parent, [name], kind)

    embedding = model.get_input_embeddings()
    if int8 and model.dtype != torch.float32 and type(embedding) is torch.nn.Embedding:
        model.set_input_embeddings(_StoredEmbedding(embedding.weight))
    # The vocabulary's matrix comes first, as it needs the most memory while it is rounded.
    replace_children(model)
    if fuse and not shared and (int8 or model.dtype == torch.float32):
        for block in [*filter(NativeBlock.fits, model.modules())]:
            kind = kind_for(block.self_attn.o_proj.weight)
            block.forward = NativeBlock(block if kind is Int8Matrix else block.float(), kind)
    for parent in [*model.modules()]:
        replace_children(parent)
    if int8:  # it may have been loaded as it is stored, which takes half the memory
        model.float()
    return_free_memory()  # of the weights as they were loaded


class _StoredEmbedding(torch.nn.Module):
    """An embedding that stays in its mapped file, of which only the rows in use are ever read."""

    def __init__(self, weight: torch.Tensor) -> None:
        super().__init__()
        self.weight = weight.detach()

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.weight[ids].float()

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.weight.float()
