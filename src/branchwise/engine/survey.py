"""Whether the prefix cache can serve a model, found by trying it on a few tokens."""

from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from branchwise.engine.attention import BlockLayout, Layout, Pending, Scoring, use_trie_attention
from branchwise.engine.passes import agrees
from branchwise.models.loading import text_config, without_load_report

ATTENTION_LAYERS = {"full_attention", "sliding_attention"}
TOKENS = [11, 5, 23, 17, 8, 29]


class Unfit(Exception):
    """Says why a cache cannot serve a model."""


class _Recorder(Layout):
    """Notes what each attention layer stores and asks for, and attends to nothing."""

    def __init__(self) -> None:
        self.empty_pools: list[torch.Tensor] = []
        self.windows: set[int | None] = set()

    def store(self, new: torch.Tensor) -> torch.Tensor:
        self.empty_pools.append(new.new_empty(0, *new.shape[1:]))
        return new

    def written(self, device: torch.device) -> torch.Tensor:
        raise NotImplementedError

    def attend(self, query: torch.Tensor, pool: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        self.windows.add(scoring.window)
        return query.transpose(0, 1)


def logits_of(model: Any, hidden: torch.Tensor) -> torch.Tensor:
    """In float32, with what some families do to them after the last layer."""
    config, logits = text_config(model), model.get_output_embeddings()(hidden).float()
    scale = (getattr(config, "logit_scale", None) or 1) / getattr(config, "logits_scaling", 1)
    logits = logits if scale == 1 else logits * scale
    cap = getattr(config, "final_logit_softcapping", None)
    return cap * (logits / cap).tanh() if cap else logits


def position_switch(model: Any) -> int | None:
    """The length beyond which LongRoPE gives all positions other keys."""
    rope = getattr(text_config(model), "rope_parameters", None) or {}
    return rope["original_max_position_embeddings"] if rope.get("rope_type") == "longrope" else None


@torch.no_grad()
def empty_pools(model: Any) -> list[torch.Tensor]:
    """One for each attention layer, of its own shape and device. Raises Unfit."""
    config, device = text_config(model), model.device
    if any(weight.is_meta for weight in model.parameters()):
        raise Unfit("some of its layers are offloaded")
    kinds = {*(getattr(config, "layer_types", None) or ())}
    if other := kinds - ATTENTION_LAYERS:
        raise Unfit(f"it has {min(other).replace('_', ' ')} layers")
    tokens = torch.tensor([TOKENS], device=device) % config.vocab_size
    backbone, has_head = model.base_model, model.get_output_embeddings() is not None

    def forward(ids: torch.Tensor, positions: list[int], layout: Layout) -> torch.Tensor:
        places = torch.tensor([positions], device=device)
        output = backbone(input_ids=ids, position_ids=places, use_cache=False, layout=layout)
        hidden: torch.Tensor = output.last_hidden_state[0]
        return hidden

    expected = (model if has_head else backbone)(input_ids=tokens, use_cache=False)[0][0]
    with _trying_our_attention(model):
        forward(tokens[:, :1], [0], recorder := _Recorder())
        if not recorder.empty_pools:
            raise Unfit("its layers do not use transformers' attention interface")
        slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
        if slides and not any(recorder.windows):
            raise Unfit("only its mask knows of its sliding window")
        # Two tokens of another sequence come between its halves, where nothing may leak.
        pools = [pool.new_empty(8, *pool.shape[1:]) for pool in recorder.empty_pools]
        slots, stranger = array("i", range(6)), array("i", [6, 7])
        layout = BlockLayout(
            [Pending(slots, 0, 3), Pending(stranger, 0, 2), Pending(slots, 3, 6)], pools
        )
        ids = torch.cat([tokens[:, :3], tokens[:, 4:], tokens[:, 3:]], dim=1)
        found = forward(ids, [0, 1, 2, 0, 1, 3, 4, 5], layout)[[0, 1, 2, 5, 6, 7]]
        if not agrees(logits_of(model, found) if has_head else found, expected, model.dtype):
            raise Unfit("it mixes tokens in other ways than by attention")
    return recorder.empty_pools


@contextmanager
def _trying_our_attention(model: Any) -> Iterator[None]:
    before = text_config(model)._attn_implementation
    try:
        with without_load_report():
            use_trie_attention(model)
        yield
    except (RuntimeError, TypeError, ValueError, IndexError, AttributeError) as error:
        raise Unfit(f"its attention is of another kind ({str(error)[:80]})") from error
    finally:
        with without_load_report():
            model.set_attn_implementation(before)
