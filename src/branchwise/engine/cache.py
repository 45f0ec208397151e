"""The prefix cache: a model run so that each distinct token prefix is forwarded once.

A slot holds one token's keys and values in every layer, and its final hidden state. The hidden
state is what lets a cached prefix be sampled from or scored again without any forward pass.
"""

import itertools
from array import array
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from branchwise.engine import attention
from branchwise.engine.linear import use_onednn
from branchwise.engine.runner import TOKENS_A_FORWARD, Runner
from branchwise.engine.trie import Cursor, TokenTrie

# Architectures whose attention and logits the tests have compared with a plain forward pass.
ARCHITECTURES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
# Dead entries stay until the pool is full, so a pool far above the need is memory wasted.
FIRST_POOL_BYTES, FIRST_POOL_SLOTS = 256 << 20, 1 << 14
HEADROOM = 1.5  # of a grown pool over its live entries
KEPT_SHARE = 0.75  # of the budget, after an eviction; the rest pays for the cost of sweeping
MAX_PATH_ENTRIES = 1 << 23  # tokens × longest prefix in one forward pass


def why_not_cacheable(model: Any) -> str | None:
    config = model.config
    if any(weight.is_meta for weight in model.parameters()):
        return "some of its layers are offloaded"
    if config.model_type not in ARCHITECTURES:
        return f"its architecture, {config.model_type}, is not one of {', '.join(ARCHITECTURES)}"
    rope = (getattr(config, "rope_parameters", None) or {}).get("rope_type")
    if rope in ("dynamic", "longrope"):
        return f"{rope} position scaling makes a prefix's keys depend on what follows it"
    return None


class CachedRunner(Runner):
    _pending: list[tuple["array[int]", int, int]]  # slots, and the range that is new
    _pending_tokens: list[int]

    def __init__(self, model: Any, budget_bytes: int) -> None:
        super().__init__(model)
        config = model.config
        heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
        size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        shapes = [(2, heads, size)] * config.num_hidden_layers + [(config.hidden_size,)]
        # Under a device map, each layer's keys and values stay beside its weights.
        layers = {
            m.layer_idx: m for m in model.modules() if getattr(m, "layer_idx", None) is not None
        }
        devices = [next(layers[index].parameters()).device for index in range(len(layers))]
        *self._pools, self._hidden = (
            torch.empty(0, *shape, dtype=model.dtype, device=device)
            for shape, device in zip(shapes, [*devices, self.device], strict=True)
        )
        self.slot_bytes = int(sum(map(np.prod, shapes))) * model.dtype.itemsize
        self._budget = max(1, budget_bytes // self.slot_bytes)
        self.trie = TokenTrie()
        self.adopt(model)
        self._grow(min(self._budget, FIRST_POOL_BYTES // self.slot_bytes, FIRST_POOL_SLOTS))

    def adopt(self, model: Any) -> None:
        model.set_attn_implementation(attention.NAME)
        use_onednn(model)
        super().adopt(model)

    def logits(self, cursors: Sequence[Cursor], last: int = 1) -> torch.Tensor:
        logits: torch.Tensor = self.model.get_output_embeddings()(self.hidden(cursors, last))
        return logits.float()

    def hidden(self, cursors: Sequence[Cursor], last: int = 1) -> torch.Tensor:
        trie, outputs, wanted = self.trie, [], array("i")
        longest = max(len(cursor.tokens) for cursor in cursors)
        batch = max(1, min(TOKENS_A_FORWARD, MAX_PATH_ENTRIES // longest))
        self.overflowed = False
        for cursor in cursors:
            if (missing := trie.follow(cursor)) > trie.free:
                # Read what is ready before its slots can be given away.
                outputs.append(self._read(wanted))
                wanted = array("i")
                self._make_room(cursor, cursors, missing)
                missing = trie.follow(cursor)
            cursor.meter.tokens += missing
            while missing:
                start, count = len(cursor.slots), min(missing, batch - len(self._pending_tokens))
                trie.insert(cursor, count)
                self._pending.append((cursor.slots, start, start + count))
                self._pending_tokens += cursor.tokens[start : start + count]
                missing -= count
                if len(self._pending_tokens) == batch:
                    self._forward_pending()
            wanted += cursor.slots[-last:]
        outputs.append(self._read(wanted))
        return torch.cat(outputs).view(len(cursors), last, -1)

    def _read(self, slots: "array[int]") -> torch.Tensor:
        self._forward_pending()
        return self._hidden[torch.from_numpy(np.array(slots, dtype=np.int64)).to(self.device)]

    def _forward_pending(self) -> None:
        if not self._pending:
            return
        slots, starts, ends = zip(*self._pending, strict=True)
        sizes, counts = np.array([len(path) for path in slots]), np.subtract(ends, starts)
        sequences = np.zeros((len(slots), sizes.max()), dtype=np.int32)
        columns = np.arange(sequences.shape[1])
        sequences[columns < sizes[:, None]] = np.frombuffer(b"".join(slots), dtype=np.int32)
        # One row a new token: its sequence's slots, up to and including its own.
        lengths = np.arange(1, counts.sum() + 1) + np.repeat(ends - counts.cumsum(), counts)
        paths = np.where(columns < lengths[:, None], np.repeat(sequences, counts, axis=0), -1)

        layout = attention.Layout(paths, lengths, self._pools)
        output = self.model.base_model(
            input_ids=torch.tensor([self._pending_tokens], device=self.device),
            position_ids=torch.from_numpy(lengths - 1)[None].to(self.device),
            use_cache=False,
            layout=layout,
        )
        self._hidden[layout.slots(self.device)[0]] = output.last_hidden_state[0].to(self.device)
        self._pending, self._pending_tokens = [], []

    def _make_room(self, cursor: Cursor, cursors: Sequence[Cursor], missing: int) -> None:
        """Free pruned branches and ended problems; then grow; and only at the budget, evict."""
        in_use = [cursor.tokens, *(other.tokens for other in cursors)]
        most = int(KEPT_SHARE * self._budget) - missing
        self.overflowed |= self.trie.sweep(itertools.chain(in_use, self.live()), most) < len(in_use)
        needed = self.trie.used + missing
        # A single sequence always gets room, whatever the budget.
        self._grow(max(min(int(HEADROOM * needed), self._budget), needed))

    def _grow(self, capacity: int) -> None:
        if capacity <= self.trie.capacity:
            return

        def grown(pool: torch.Tensor) -> torch.Tensor:
            larger = pool.new_empty(capacity, *pool.shape[1:])
            larger[: len(pool)] = pool
            return larger

        for layer, pool in enumerate(self._pools):  # one at a time, to keep the peak low
            self._pools[layer] = grown(pool)
        self._hidden = grown(self._hidden)
        self.trie.grow(capacity)

    def clear(self) -> None:
        """Forget everything, as after an interrupted forward pass or a change of weights."""
        capacity, self.trie = self.trie.capacity, TokenTrie()
        self.trie.grow(capacity)
        self._pending, self._pending_tokens = [], []
