"""The fast way to train an adapter on a CPU, for Llama and its kin.

A batch is one flat row without padding, in which the prompts' common opening stands once. The
frozen weights are arranged once for each direction, and only labelled tokens reach the last MLP
and the vocabulary. It reads the PEFT model's own adapter weights, and changes nothing in it.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn import functional
from transformers import Trainer

from branchwise.engine.blocks import FAMILIES
from branchwise.engine.cpu.int8 import Int8Matrix
from branchwise.engine.cpu.linear import PackedMatrix, has_onednn
from branchwise.engine.cpu.tuning import suits_int8
from branchwise.engine.matrices import Matrix
from branchwise.engine.survey import position_switch
from branchwise.models.loading import pick_dtype
from branchwise.training.examples import IGNORED
from branchwise.training.packing import Example, common_opening


def can_flatten(config: Any) -> bool:
    if config.model_type not in FAMILIES or hasattr(config, "quantization_config"):
        return False
    has_more = getattr(config, "sliding_window", None) or config.attention_dropout
    return (
        has_onednn() and config.hidden_act == "silu" and not (has_more or position_switch(config))
    )


def collate_flat(examples: Sequence[Example]) -> Example:
    """`sizes` are of the opening, and then of what is left of each example."""
    start = len(opening := common_opening(examples))
    parts = [opening, *(one["input_ids"][start:-1] for one in examples)]
    rows: dict[str, list[Sequence[int]]] = {
        "tokens": parts,
        "positions": [range(start), *(range(start, start + len(part)) for part in parts[1:])],
        "shift_labels": [[IGNORED] * start, *(one["labels"][start + 1 :] for one in examples)],
    }
    batch = {name: torch.tensor([*itertools.chain(*own)]) for name, own in rows.items()}
    return batch | {"labels": batch["shift_labels"], "sizes": [*map(len, parts)]}


class FlatModel:
    def __init__(self, adapted: Any, precision: str) -> None:
        """With `auto`, the frozen weights are int8 wherever the model is sampled in that."""
        model = adapted.get_base_model()
        dtype = getattr(torch, pick_dtype(precision, model.device))
        kind = Int8Matrix if precision == "auto" and suits_int8(model.config) else PackedMatrix
        self._backbone, self._dtype, self._blocks = model.model, dtype, []
        learns = False  # below the first adapter, no gradient is needed
        for block in model.model.layers:
            learns |= any(weight.requires_grad for weight in block.parameters())
            self._blocks.append(_Block(block, kind, dtype, learns))
        self._head = _Linear([model.lm_head], kind, dtype, learns)

    def loss(self, batch: Example) -> torch.Tensor:
        """Summed over the labelled tokens."""
        x = self._backbone.embed_tokens(batch["tokens"]).float()
        cos, sin = (
            one[0, :, None] for one in self._backbone.rotary_emb(x, batch["positions"][None])
        )
        sin = torch.cat([-sin[..., : sin.shape[-1] // 2], sin[..., sin.shape[-1] // 2 :]], dim=-1)
        cos, sin = cos.to(self._dtype), sin.to(self._dtype)
        labelled = (labels := batch["shift_labels"]) != IGNORED
        for block in self._blocks:
            x = x + block.attend(x, cos, sin, batch["sizes"])
            x = x[labelled] if block is self._blocks[-1] else x
            x = x + block.transform(x)
        logits = self._head(_normalised(x, self._backbone.norm)).float()
        return functional.cross_entropy(logits, labels[labelled], reduction="sum")


class FlatTrainer(Trainer):
    flat: FlatModel

    def compute_loss(self, model: Any, inputs: Any, *_: Any, **given: Any) -> torch.Tensor:
        labelled = given.get("num_items_in_batch") or (inputs["labels"] != IGNORED).sum()
        with torch.autocast("cpu", enabled=False):
            loss: torch.Tensor = self.flat.loss(inputs) / labelled
        return loss


class _Block:
    def __init__(self, block: Any, *how: Any) -> None:
        self._block, attention, mlp = block, block.self_attn, block.mlp
        self._project = _Linear([attention.q_proj, attention.k_proj, attention.v_proj], *how)
        self._combine = _Linear([attention.o_proj], *how)
        self._widen = _Linear([mlp.gate_proj, mlp.up_proj], *how)
        self._narrow = _Linear([mlp.down_proj], *how)

    def attend(
        self, x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, sizes: list[int]
    ) -> torch.Tensor:
        attention = self._block.self_attn
        heads, key_heads = (
            attention.config.num_attention_heads,
            attention.config.num_key_value_heads,
        )
        projected = self._project(_normalised(x, self._block.input_layernorm))
        by_head = projected.view(len(x), -1, attention.head_dim)
        query, key, value = by_head.split([heads, key_heads, key_heads], dim=1)
        if hasattr(attention, "q_norm"):  # Qwen3's
            query, key = _normalised(query, attention.q_norm), _normalised(key, attention.k_norm)
        if getattr(attention, "use_rope", True):  # some of SmolLM3's have no positions
            query, key = (
                torch.addcmul(one * cos, one.roll(one.shape[-1] // 2, dims=-1), sin)
                for one in (query, key)
            )
        return self._combine(_attended(query, key, value, sizes, attention.scaling))

    def transform(self, x: torch.Tensor) -> torch.Tensor:
        both = self._widen(_normalised(x, self._block.post_attention_layernorm))
        gate, up = both.chunk(2, dim=1)
        return self._narrow(functional.silu(gate) * up)


def _normalised(x: torch.Tensor, norm: Any) -> torch.Tensor:
    return functional.rms_norm(x, x.shape[-1:], norm.weight.to(x.dtype), norm.variance_epsilon)


def _attended(
    query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, sizes: list[int], scale: float
) -> torch.Tensor:
    """Of (tokens, heads, size). Each example sees the opening, and its own earlier tokens.

    Plain products are several times as fast as torch's fused attention in bfloat16.
    """
    queries = query.unflatten(1, (key.shape[1], -1)).transpose(0, 1).split(sizes, dim=1)
    keys, values = (one.transpose(0, 1).split(sizes, dim=1) for one in (key, value))
    outputs = []
    for part in [part for part, size in enumerate(sizes) if size]:
        seen_keys, seen_values = (
            torch.cat([one[0], one[part]], dim=1) if part else one[0] for one in (keys, values)
        )
        rows, columns, group = sizes[part], seen_keys.shape[1], queries[part].shape[2]
        hidden = _mask(rows, columns, group, query.dtype)
        scores = torch.baddbmm(hidden, queries[part].flatten(1, 2), seen_keys.mT, alpha=scale)
        outputs.append((scores.softmax(dim=-1) @ seen_values).unflatten(1, (rows, group)))
    return torch.cat(outputs, dim=1).transpose(0, 1).flatten(1)


@functools.lru_cache(maxsize=32)  # every block of a pass needs the same few
def _mask(rows: int, columns: int, group: int, dtype: torch.dtype) -> torch.Tensor:
    later = torch.full((rows, columns), -torch.inf, dtype=dtype).triu(columns - rows + 1)
    return later.repeat_interleave(group, dim=0)


class _Linear:
    """Layers with the same input as one matrix, with their adapters if they have any."""

    def __init__(
        self, layers: Sequence[Any], kind: type[Matrix], dtype: torch.dtype, learns: bool
    ) -> None:
        weight = torch.cat([layer.weight.detach() for layer in layers]).to(dtype)
        biases = [layer.bias.detach().to(dtype) for layer in layers if layer.bias is not None]
        self.forward = kind(weight, torch.cat(biases) if biases else None)
        self.backward = kind(weight.T.contiguous(), None) if learns else None
        self._adapters, self._dtype = [one for one in layers if hasattr(one, "lora_A")], dtype

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        down = up = None
        if adapters := self._adapters:
            down = torch.cat([one.lora_A.default.weight for one in adapters]).to(self._dtype)
            ups = (one.lora_B.default.weight * one.scaling["default"] for one in adapters)
            up = torch.block_diag(*ups).to(self._dtype)
        output: torch.Tensor = _Adapted.apply(x.to(self._dtype), down, up, self)
        return output


class _Adapted(torch.autograd.Function):
    """x Wᵀ + x Aᵀ Bᵀ for a frozen W, with the sums made in place."""

    @staticmethod
    def forward(context: Any, x: torch.Tensor, down: Any, up: Any, linear: _Linear) -> torch.Tensor:
        context.linear, output = linear, linear.forward(x).to(x.dtype)
        if down is None:
            return output
        context.save_for_backward(x, low := x @ down.T, down, up)
        return output.addmm_(low, up.T)

    @staticmethod
    def backward(context: Any, gradient: torch.Tensor) -> Any:
        of_input = context.linear.backward(gradient := gradient.contiguous()).to(gradient.dtype)
        if not context.saved_tensors:
            return of_input, None, None, None
        x, low, down, up = context.saved_tensors
        of_low = gradient @ up
        return of_input.addmm_(of_low, down), of_low.T @ x, gradient.T @ low, None
