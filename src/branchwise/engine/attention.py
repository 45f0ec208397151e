"""Attention over the prefix cache, plugged into stock models through `AttentionInterface`.

The new tokens of all sequences form one flat row without padding. It is cut into blocks of
neighbours. A block reads the union of its tokens' prefixes once, and a mask shows each token its
own. So siblings share the cost of reading a prefix, as well as the cost of computing it.
"""

from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "branchwise_trie"
BLOCK_SIZES = (1, 4, 8, 16, 32, 64)
READ_COST = 12  # of fetching a key and value, in units of attending to them from one token
# Keys and values fetched at once. On a CPU they should stay in its cache until they are used.
FETCHED_BYTES = {"cpu": 3 << 20, "cuda": 256 << 20}


class Layout:
    """Where a forward pass writes its keys and values, and which ones each token reads."""

    def __init__(self, paths: np.ndarray, lengths: np.ndarray, pools: list[torch.Tensor]) -> None:
        """`paths` (tokens, longest) has each token's prefix as slots, itself last, then -1."""
        self.pools = pools  # a layer: (slots, 2, heads, head size)
        # In half precision, torch's attention on a CPU is far slower.
        self.dtype = torch.float32 if pools[0].is_cpu else pools[0].dtype
        count = len(paths)
        self._written = paths[np.arange(count), lengths - 1].astype(np.int64)

        valid = paths >= 0
        fresh = valid.copy()  # not also on the path of the token before
        fresh[1:] &= paths[1:] != paths[:-1]
        self.block = block = _best_block(fresh.sum(axis=1), lengths)
        fresh[::block] = valid[::block]

        # Number the fresh entries. Any other entry has the number of the fresh one above it.
        numbers = np.cumsum(fresh, axis=None, dtype=np.int32).reshape(paths.shape)
        block_starts = numbers[::block, 0]
        block_of = np.arange(count) // block
        columns = np.maximum.accumulate(numbers * fresh, axis=0) - block_starts[block_of, None]

        rows, positions = np.nonzero(fresh)
        places = block_of[rows], columns[rows, positions]
        shape = (len(block_starts), int(places[1].max()) + 1)
        # Spare columns point at a written slot: memory never written could hold NaN.
        keys = np.full(shape, paths[0, 0], dtype=np.int64)
        keys[places] = paths[rows, positions]
        self._keys = keys
        self.key_counts = np.diff(block_starts, append=numbers[-1, -1] + 1).tolist()  # a block
        self._key_positions = np.zeros(shape, dtype=np.int32)
        self._key_positions[places] = positions

        # Spare rows see one key, as a softmax over nothing is NaN.
        visible = np.zeros((shape[0] * block, shape[1]), dtype=bool)
        visible[np.arange(count)[:, None], columns * valid] = True
        visible[:count, 0] = columns[:, 0] == 0
        visible[count:, 0] = True
        self._visible = visible.reshape(shape[0], block, shape[1])
        self._positions = np.pad(lengths - 1, (0, len(visible) - count)).reshape(-1, block)
        self._masks: dict[tuple[int | None, torch.device], torch.Tensor] = {}
        self._slots: dict[torch.device, tuple[torch.Tensor, torch.Tensor]] = {}

    def slots(self, device: torch.device) -> tuple[torch.Tensor, torch.Tensor]:
        """The slots that the pass writes (tokens,), and those that it reads (blocks, keys)."""
        if device not in self._slots:
            written, read = map(torch.from_numpy, (self._written, self._keys))
            self._slots[device] = written.to(device), read.to(device)
        return self._slots[device]

    def mask(self, window: int | None, groups: int, device: torch.device) -> torch.Tensor:
        """(blocks, 1, groups × block, keys), to be added to the attention scores."""
        if (window, device) not in self._masks:
            visible = self._visible
            if window is not None:
                distances = self._positions[:, :, None] - self._key_positions[:, None, :]
                visible = visible & (distances < window)
            mask = torch.where(torch.from_numpy(visible).to(device), 0.0, -torch.inf)
            self._masks[window, device] = mask.to(self.dtype).repeat(1, groups, 1)[:, None]
        return self._masks[window, device]


def _best_block(fresh: np.ndarray, lengths: np.ndarray) -> int:
    """Large blocks read a shared prefix less often, but attend to more keys that are masked."""

    def cost(block: int) -> int:
        starts = np.arange(0, len(fresh), block)
        keys = np.add.reduceat(fresh, starts) - fresh[starts] + lengths[starts]
        return int(len(starts) * keys.max() * (READ_COST + block))

    return min(BLOCK_SIZES, key=cost)


def trie_attention(
    module: Any,
    query: torch.Tensor,  # (1, heads, tokens, head size)
    key: torch.Tensor,  # (1, key heads, tokens, head size)
    value: torch.Tensor,
    attention_mask: None,
    *,
    layout: Layout,
    scaling: float | None = None,
    sliding_window: int | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    pool = layout.pools[module.layer_idx]
    written, read = layout.slots(pool.device)
    pool[written] = torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1)

    heads, count, size = query.shape[1:]
    key_heads, (blocks, keys), block = key.shape[1], read.shape, layout.block
    groups = heads // key_heads
    # Query heads that share a key head become further rows, so no key is ever repeated.
    query = pad(query[0].to(layout.dtype), (0, 0, 0, blocks * block - count))
    query = query.reshape(key_heads, groups, blocks, block, size).permute(2, 0, 1, 3, 4)
    query = query.reshape(blocks, key_heads, groups * block, size)
    mask = layout.mask(sliding_window, groups, pool.device)

    outputs = []
    most = FETCHED_BYTES.get(pool.device.type, FETCHED_BYTES["cuda"])
    at_once = max(1, most // (keys * pool[0].nbytes))
    for start in range(0, blocks, at_once):
        part = slice(start, start + at_once)
        used = max(layout.key_counts[part])
        fetched = pool.index_select(0, read[part, :used].flatten()).to(layout.dtype)
        key, value = fetched.view(-1, used, 2, key_heads, size).permute(2, 0, 3, 1, 4)
        visible = mask[part, ..., :used]
        outputs.append(
            scaled_dot_product_attention(query[part], key, value, visible, scale=scaling)
        )
    output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
    output = output.unflatten(2, (groups, block)).permute(0, 3, 1, 2, 4)
    return output.reshape(1, blocks * block, heads, size)[:, :count].to(pool.dtype), None


AttentionInterface.register(NAME, trie_attention)
