"""Attention over the prefix cache, plugged into stock models through `AttentionInterface`.

The new tokens of all sequences form one flat row without padding. A layout says which slots of the
cache each token attends to. `BlockLayout` cuts the row into blocks of neighbours. A block reads the
union of its tokens' prefixes once, and a mask shows each token its own. So siblings share the cost
of reading a prefix, as well as the cost of computing it.
"""

import itertools
from abc import ABC, abstractmethod
from array import array
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

NAME = "branchwise_trie"
BLOCK_SIZES = (1, 4, 8, 16, 32, 64)
READ_COST = 12  # of fetching a key and value, in units of attending to them from one token
# Keys and values fetched at once. On a CPU they should stay in its cache until they are used.
FETCHED_BYTES = {"cpu": 3 << 20, "cuda": 256 << 20}


class Pending(NamedTuple):
    """A sequence, of which the range from `start` to `end` has yet to be computed."""

    slots: "array[int]"
    start: int
    end: int


class Scoring(NamedTuple):
    """How one layer turns queries and keys into weights."""

    scale: float
    window: int | None = None
    cap: float | None = None  # scores are squeezed below it (Gemma 2)
    sinks: torch.Tensor | None = None  # a score for each head, of a key with no value (gpt-oss)


class Layout(ABC):
    """Of one forward pass. Each attention layer takes the next of the pools."""

    def __init__(self, pools: Sequence[torch.Tensor]) -> None:
        self.pools = itertools.cycle(pools)  # each: (slots, 2, key heads, head size)

    def store(self, new: torch.Tensor) -> torch.Tensor:
        """Write a layer's new keys and values, and return its pool."""
        pool = next(self.pools)
        pool[self.written(pool.device)] = new.to(pool.dtype)
        return pool

    @abstractmethod
    def written(self, device: torch.device) -> torch.Tensor:
        """The slot of each new token."""

    @abstractmethod
    def attend(self, query: torch.Tensor, pool: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        """From (heads, tokens, head size) to (tokens, heads, head size)."""


class BlockLayout(Layout):
    def __init__(self, pending: Sequence[Pending], pools: Sequence[torch.Tensor]) -> None:
        super().__init__(pools)
        self.dtype = attention_dtype(pools[0])
        paths, lengths = _paths(pending)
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

    def written(self, device: torch.device) -> torch.Tensor:
        return self.slots(device)[0]

    def attend(self, query: torch.Tensor, pool: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        read, (heads, count, size) = self.slots(pool.device)[1], query.shape
        key_heads, (blocks, keys), block = pool.shape[2], read.shape, self.block
        groups, given = heads // key_heads, query.dtype
        # Query heads that share a key head become further rows, so no key is ever repeated.
        query = pad(query.to(self.dtype), (0, 0, 0, blocks * block - count))
        query = query.reshape(key_heads, groups, blocks, block, size).permute(2, 0, 1, 3, 4)
        query = query.reshape(blocks, key_heads, groups * block, size)
        mask = self.mask(scoring.window, groups, pool.device)

        outputs = []
        most = FETCHED_BYTES.get(pool.device.type, FETCHED_BYTES["cuda"])
        at_once = max(1, most // (keys * pool[0].nbytes))
        for start in range(0, blocks, at_once):
            part = slice(start, start + at_once)
            used = max(self.key_counts[part])
            fetched = pool.index_select(0, read[part, :used].flatten()).to(self.dtype)
            key, value = fetched.view(-1, used, 2, key_heads, size).permute(2, 0, 3, 1, 4)
            outputs.append(attended(query[part], key, value, mask[part, ..., :used], scoring))
        output = torch.cat(outputs) if len(outputs) > 1 else outputs[0]
        output = output.unflatten(2, (groups, block)).permute(0, 3, 1, 2, 4)
        return output.reshape(blocks * block, heads, size)[:count].to(given)


def attention_dtype(pool: torch.Tensor) -> torch.dtype:
    """In half precision, torch's attention on a CPU is far slower."""
    return torch.float32 if pool.is_cpu else pool.dtype


def attended(
    query: torch.Tensor,  # (batch, key heads, groups × tokens, head size)
    key: torch.Tensor,
    value: torch.Tensor,
    mask: torch.Tensor | None,
    scoring: Scoring,
) -> torch.Tensor:
    if scoring.cap is None and scoring.sinks is None:
        return scaled_dot_product_attention(query, key, value, mask, scale=scoring.scale)
    scores = (query @ key.mT).float() * scoring.scale
    if scoring.cap is not None:
        scores = scoring.cap * (scores / scoring.cap).tanh()
    scores = scores if mask is None else scores + mask
    total = scores.logsumexp(dim=-1, keepdim=True)
    if scoring.sinks is not None:
        sinks = scoring.sinks.float().view(key.shape[1], -1, 1)
        total = total.logaddexp(sinks.repeat_interleave(query.shape[2] // sinks.shape[1], dim=1))
    return (scores - total).exp().to(value.dtype) @ value


def _paths(pending: Sequence[Pending]) -> tuple[np.ndarray, np.ndarray]:
    """For each new token, its prefix as slots, itself last and then -1; and that one's length."""
    slots, starts, ends = zip(*pending, strict=True)
    sizes, counts = np.array([len(path) for path in slots]), np.subtract(ends, starts)
    sequences = np.zeros((len(slots), sizes.max()), dtype=np.int32)
    columns = np.arange(sequences.shape[1])
    sequences[columns < sizes[:, None]] = np.frombuffer(b"".join(slots), dtype=np.int32)
    lengths = np.arange(1, counts.sum() + 1) + np.repeat(ends - counts.cumsum(), counts)
    return np.where(columns < lengths[:, None], np.repeat(sequences, counts, axis=0), -1), lengths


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
    softcap: float | None = None,
    s_aux: torch.Tensor | None = None,
    **_: Any,
) -> tuple[torch.Tensor, None]:
    scoring = Scoring(scaling or query.shape[-1] ** -0.5, sliding_window, softcap, s_aux)
    pool = layout.store(torch.stack([key[0].transpose(0, 1), value[0].transpose(0, 1)], dim=1))
    return layout.attend(query[0], pool, scoring)[None], None


def use_trie_attention(model: Any) -> None:
    AttentionInterface.register(NAME, trie_attention)
    model.set_attn_implementation(NAME)
