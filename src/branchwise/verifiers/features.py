"""What a probe reads: a path's hidden states, pooled, and how sure the policy was along it."""

import hashlib
import math
from array import array
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import torch
from torch.nn.functional import normalize, pad

from branchwise.models.cards import POOLINGS

TOP_TOKENS = 20  # DeepConf's k, and as many as a server gives
LEAST_DOUBT = 0.01  # so that a path without any doubt still has a mean
CONFIDENCES = (
    *("mean_logprob", "least_logprob", "total_logprob", "mean_entropy", "most_entropy"),
    *("self_certainty", "least_certainty", "confidence", "log_length"),
)


class Forecast(NamedTuple):
    """A row for each position: a summary of the policy's distribution over the next token."""

    tokens: torch.Tensor  # (positions, TOP_TOKENS), likeliest first
    logprobs: torch.Tensor
    certainty: torch.Tensor  # (positions,): the KL divergence from the uniform distribution

    @classmethod
    def of(cls, logits: torch.Tensor) -> Self:
        top, total = logits.topk(min(TOP_TOKENS, logits.shape[1])), logits.logsumexp(dim=-1)
        certainty = total - logits.mean(dim=-1) - math.log(logits.shape[1])
        return cls(top.indices, top.values - total[:, None], certainty)


class Trace(NamedTuple):
    """What the policy computed along some solutions. Position 0 is the prompt's last token."""

    states: torch.Tensor  # (paths, positions, layers, hidden size), each of unit root mean square
    forecast: Forecast  # with the same first two dimensions
    lengths: Sequence[int]  # a path's further positions are padding


class Features(NamedTuple):
    states: torch.Tensor  # (paths, layers, POOLINGS, hidden size)
    confidence: torch.Tensor  # (paths, CONFIDENCES)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def pooled(trace: Trace, solutions: Sequence[Sequence[int]]) -> Features:
    """A path's trace may stop before its solution's last token is read."""
    states, (tokens, logprobs, certainty) = trace.states.float(), trace.forecast
    entropy = -(logprobs.exp() * logprobs).sum(dim=-1)
    positions = torch.arange(states.shape[1], device=states.device)
    lengths, counts = positions.new_tensor([trace.lengths, [*map(len, solutions)]])

    # Each state is weighted by the doubt at the token that it has just read.
    is_read, doubt = positions < lengths[:, None], pad(entropy, (1, -1)) + LEAST_DOUBT
    pools = {"mean": is_read, "doubt": is_read * doubt, "last": positions == lengths[:, None] - 1}
    weights = normalize(torch.stack([pools[name].float() for name in POOLINGS], dim=1), p=1, dim=-1)

    # A token outside the likeliest counts as the least of those.
    drawn = np.zeros(entropy.shape, dtype=np.int64)
    for row, solution in zip(drawn, solutions, strict=True):
        row[: len(solution)] = solution
    picked = tokens == torch.from_numpy(drawn).to(tokens.device)[..., None]
    logprob = torch.where(picked, logprobs, logprobs[..., -1:]).amax(dim=-1)
    is_drawn = positions < counts[:, None]

    def mean(measure: torch.Tensor) -> torch.Tensor:
        return measure.where(is_drawn, 0).sum(dim=1) / counts

    def least(measure: torch.Tensor) -> torch.Tensor:
        return measure.where(is_drawn, torch.inf).amin(dim=1)

    confidences = [
        *(mean(logprob), least(logprob), mean(logprob) * counts, mean(entropy), -least(-entropy)),
        *(mean(certainty), least(certainty), -mean(logprobs.mean(dim=-1)), counts.log()),
    ]
    return Features(
        torch.einsum("npt,ntlh->nlph", weights, states),
        torch.stack(confidences, dim=1).where(counts[:, None] > 0, 0),
    )


def path_key(tokens: Sequence[int]) -> str:
    """The name that a path's features are stored under, from its prompt and its steps."""
    return hashlib.blake2b(array("i", tokens), digest_size=16).hexdigest()
