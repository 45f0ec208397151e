"""From logits to tokens, with noise that depends only on each draw's own key and position."""

import math
from typing import Any

import numpy as np
import torch
from torch.nn.functional import pad

from branchwise.engine.sending import sent
from branchwise.search.requests import Sampling

NUCLEUS_GUESS = 512  # most nuclei are smaller, which saves sorting the vocabulary
CPU_LOGITS_AT_ONCE = 1 << 19


def rows_at_once(logits: torch.Tensor) -> int:
    """Logits are gone over many times, so a CPU takes as many as stay in its own cache."""
    return max(1, CPU_LOGITS_AT_ONCE // logits.shape[1] if logits.is_cpu else len(logits))


def sample_tokens(
    logits: torch.Tensor,
    sampling: Sampling,
    keys: np.ndarray,
    positions: np.ndarray,
    rows: np.ndarray,
) -> torch.Tensor:
    """One token a key, from that key's entry of `rows` in the logits.

    The Gumbel-max trick picks a bucket of the vocabulary, and then within it. That is exact, and
    needs 2√V random numbers a token instead of V. Unlike inverting the cumulative distribution,
    it almost never changes its pick over a rounding difference.
    """
    own = sent(rows, logits.device)
    if sampling.temperature == 0:
        return logits.argmax(dim=-1)[own]
    weights = token_weights(logits, sampling)
    side = math.isqrt(weights.shape[1] - 1) + 1
    buckets = pad(weights, (0, -weights.shape[1] % side)).view(len(weights), -1, side)
    waits = exponential_noise(keys, positions, 2 * side, logits.device)
    bucket = (buckets.sum(dim=-1)[own] / waits[:, : buckets.shape[1]]).argmax(dim=-1)
    within = buckets[own, bucket]
    return bucket * side + (within / waits[:, side:]).argmax(dim=-1)


def token_weights(logits: torch.Tensor, sampling: Sampling) -> torch.Tensor:
    """Probabilities after temperature, then top-k, then top-p; not normalised again."""
    if sampling.temperature != 1:
        logits = logits / max(sampling.temperature, 1e-30)
    weights = logits.softmax(dim=-1)
    vocabulary = weights.shape[1]
    if sampling.top_k is None and sampling.top_p == 1:
        return weights
    top = weights.topk(min(sampling.top_k or NUCLEUS_GUESS, vocabulary)).values
    least = top[:, -1:]
    if sampling.top_p < 1:
        mass = top.sum(dim=-1, keepdim=True)
        least = _least_in_nucleus(top, sampling.top_p * (mass if sampling.top_k else 1))
        if not sampling.top_k and (wide := mass[:, 0] < sampling.top_p).any():
            ordered = weights[wide].sort(descending=True).values
            least[wide] = _least_in_nucleus(ordered, sampling.top_p)
    return weights.masked_fill_(weights < least, 0)


def _least_in_nucleus(ordered: torch.Tensor, mass: torch.Tensor | float) -> torch.Tensor:
    size = (ordered.cumsum(dim=-1) < mass).sum(dim=-1, keepdim=True)
    return ordered.gather(1, size.clamp(max=ordered.shape[1] - 1))


def exponential_noise(
    keys: np.ndarray, positions: np.ndarray, count: int, device: torch.device
) -> torch.Tensor:
    """(rows, count), from SplitMix64 at counters that no node's key is derived from.

    A GPU makes its own, in signed integers as torch has no others. Elsewhere numpy is faster.
    """

    def placed(numbers: np.ndarray) -> Any:
        signed = numbers.view(np.int64)
        return sent(signed, device) if device.type == "cuda" else signed

    def shifted(bits: Any, places: int) -> Any:
        return (bits >> places) & ((1 << (64 - places)) - 1)

    counters = ((placed(positions)[:, None] + 1) << 32) + placed(np.arange(count))
    mixed = placed(keys)[:, None] + counters * (0x9E3779B97F4A7C15 - 2**64)
    mixed = (mixed ^ shifted(mixed, 30)) * (0xBF58476D1CE4E5B9 - 2**64)
    mixed = (mixed ^ shifted(mixed, 27)) * (0x94D049BB133111EB - 2**64)
    uniform = (torch.as_tensor(shifted(mixed, 12)).double() + 0.5) * 2.0**-52
    return (-uniform.log()).float().to(device)
