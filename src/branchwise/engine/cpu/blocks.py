"""The block of Llama and its kin, with four matrices for seven and few other steps."""

from typing import Any

import torch

from branchwise.engine.attention import Layout, Scoring
from branchwise.engine.cpu.linear import Matrix, is_linear, replace_layers
from branchwise.engine.cpu.native import call, library

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
BLOCKS = tuple(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES)
WIDEST_VECTOR = 16  # floats


def can_fuse(module: Any) -> bool:
    if type(module).__module__ not in BLOCKS or not hasattr(module, "self_attn"):
        return False
    attention, mlp = module.self_attn, module.mlp
    layers = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
    return (
        all(map(is_linear, [*layers, mlp.gate_proj, mlp.up_proj, mlp.down_proj]))
        and "forward" not in vars(module)
        and mlp.config.hidden_act == "silu"
        and mlp.intermediate_size % WIDEST_VECTOR == 0
        and library() is not None
    )


def fused_pools(model: Any) -> list[torch.Tensor] | None:
    """An empty pool of keys and values for each block, if all of them can be fused."""
    blocks = getattr(model.base_model, "layers", ())
    if not (blocks and all(map(can_fuse, blocks)) and all(w.is_cpu for w in model.parameters())):
        return None
    heads = model.config.num_key_value_heads
    return [torch.empty(0, 2, heads, block.self_attn.head_dim) for block in blocks]


class FusedBlock:
    """A `forward` for the block, in float32 and over the prefix cache."""

    def __init__(self, block: Any, kind: type[Matrix]) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.project = replace_layers(attention, ["q_proj", "k_proj", "v_proj"], kind)
        self.combine = replace_layers(attention, ["o_proj"], kind)
        self.widen = replace_layers(mlp, ["gate_proj", "up_proj"], kind)
        self.narrow = replace_layers(mlp, ["down_proj"], kind)
        self.before_attention = _Norm(block.input_layernorm)
        self.before_mlp = _Norm(block.post_attention_layernorm)
        config, self.size = attention.config, attention.head_dim
        self.heads, self.key_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_norms = []  # Qwen3's
        if hasattr(attention, "q_norm"):
            queries, keys = slice(self.heads), slice(self.heads, self.heads + self.key_heads)
            self.head_norms = [(queries, _Norm(attention.q_norm)), (keys, _Norm(attention.k_norm))]
        self.has_positions = getattr(attention, "use_rope", True)  # some of SmolLM3's have none
        window = config.sliding_window if config.model_type == "mistral" else None
        self.scoring = Scoring(attention.scaling, getattr(attention, "sliding_window", window))

    def __call__(
        self,
        hidden: torch.Tensor,  # (1, tokens, hidden size)
        *,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        layout: Layout,
        **_: Any,
    ) -> torch.Tensor:
        x, heads, size = hidden[0], self.heads, self.size
        projected = self.project(self.before_attention(x)).view(len(x), -1, size)
        for own, norm in self.head_norms:
            projected[:, own] = norm(projected[:, own])
        if self.has_positions:
            cosines, sines = (one.contiguous() for one in position_embeddings)
            rotated = heads + self.key_heads  # all but the values
            call("rotate", projected, cosines, sines, *projected.shape[:2], rotated, size)
        pool = layout.store(projected[:, heads:].view(len(x), 2, -1, size))
        attended = layout.attend(projected[:, :heads].transpose(0, 1), pool, self.scoring)
        x = self.combine(attended.reshape(len(x), -1)).add_(x)

        both = self.widen(self.before_mlp(x))
        gated = both.new_empty(len(x), both.shape[1] // 2)
        call("swiglu", both, gated, *gated.shape)
        return self.narrow(gated).add_(x)[None]


class _Norm:
    def __init__(self, module: Any) -> None:
        self.weight, self.epsilon = module.weight.detach().float(), module.variance_epsilon

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        x, width = x.contiguous(), x.shape[-1]
        output = torch.empty_like(x)
        call("rms_norm", x, self.weight, output, x.numel() // width, width, self.epsilon)
        return output
