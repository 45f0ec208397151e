"""The block of Llama and its kin, with four matrices for seven and few other steps."""

from typing import Any

import torch
from torch.nn.functional import silu

from branchwise.engine.attention import Layout, Scoring
from branchwise.engine.matrices import Matrix, PlainMatrix, is_linear, replace_layers

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "smollm3")
BLOCKS = tuple(f"transformers.models.{family}.modeling_{family}" for family in FAMILIES)


class FusedBlock:
    """A `forward` for the block, over the prefix cache. A GPU runs a third as many kernels."""

    def __init__(self, block: Any, kind: type[Matrix] = PlainMatrix) -> None:
        attention, mlp = block.self_attn, block.mlp
        self.project = replace_layers(attention, ["q_proj", "k_proj", "v_proj"], kind)
        self.combine = replace_layers(attention, ["o_proj"], kind)
        self.widen = replace_layers(mlp, ["gate_proj", "up_proj"], kind)
        self.narrow = replace_layers(mlp, ["down_proj"], kind)
        self.before_attention = block.input_layernorm
        self.before_mlp = block.post_attention_layernorm
        config, self.size = attention.config, attention.head_dim
        self.heads, self.key_heads = config.num_attention_heads, config.num_key_value_heads
        self.head_norms = []  # Qwen3's
        if hasattr(attention, "q_norm"):
            queries, keys = slice(self.heads), slice(self.heads, self.heads + self.key_heads)
            self.head_norms = [(queries, attention.q_norm), (keys, attention.k_norm)]
        self.has_positions = getattr(attention, "use_rope", True)  # some of SmolLM3's have none
        window = config.sliding_window if config.model_type == "mistral" else None
        self.scoring = Scoring(attention.scaling, getattr(attention, "sliding_window", window))

    @classmethod
    def fits(cls, module: Any) -> bool:
        if type(module).__module__ not in BLOCKS or not hasattr(module, "self_attn"):
            return False
        attention, mlp = module.self_attn, module.mlp
        layers = [attention.q_proj, attention.k_proj, attention.v_proj, attention.o_proj]
        return (
            all(map(is_linear, [*layers, mlp.gate_proj, mlp.up_proj, mlp.down_proj]))
            and "forward" not in vars(module)
            and mlp.config.hidden_act == "silu"
        )

    def __call__(
        self,
        hidden: torch.Tensor,  # (1, tokens, hidden size)
        *,
        position_embeddings: tuple[torch.Tensor, torch.Tensor],
        layout: Layout,
        **_: Any,
    ) -> torch.Tensor:
        x, heads, size = hidden[0], self.heads, self.size
        projected = self.project(self.normed(x, self.before_attention)).view(len(x), -1, size)
        for own, norm in self.head_norms:
            projected[:, own] = self.normed(projected[:, own], norm)
        if self.has_positions:
            self.rotate(projected, heads + self.key_heads, *position_embeddings)
        pool = layout.store(projected[:, heads:].view(len(x), 2, -1, size))
        attended = layout.attend(projected[:, :heads].transpose(0, 1), pool, self.scoring)
        x = self.combine(attended.reshape(len(x), -1)).add_(x)
        return self.narrow(self.gated(self.widen(self.normed(x, self.before_mlp)))).add_(x)[None]

    def normed(self, x: torch.Tensor, norm: Any) -> torch.Tensor:
        return torch.rms_norm(x, x.shape[-1:], norm.weight, norm.variance_epsilon)

    def rotate(
        self, projected: torch.Tensor, heads: int, cosines: torch.Tensor, sines: torch.Tensor
    ) -> None:
        """RoPE, in place, on so many of the first heads."""
        rotated, half = projected[:, :heads], self.size // 2
        crossed = rotated * sines[0, :, None]
        rotated *= cosines[0, :, None]
        rotated[..., :half].sub_(crossed[..., half:])
        rotated[..., half:].add_(crossed[..., :half])

    def gated(self, both: torch.Tensor) -> torch.Tensor:
        gates, values = both.chunk(2, dim=1)
        return silu(gates).mul_(values)


def fuse_blocks(model: Any) -> None:
    """Unless other models use the same weights, which would then be held twice."""
    if not getattr(model, "shares_weights", False):
        for block in [*filter(FusedBlock.fits, model.modules())]:
            block.forward = FusedBlock(block)
