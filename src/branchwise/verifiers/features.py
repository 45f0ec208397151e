"""What a probe reads: a path's hidden states, pooled, and how sure the policy was along it."""

import math
from collections.abc import Sequence
from typing import NamedTuple, Self

import torch

from branchwise.models.cards import POOLS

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
    """What the policy computed along a solution. Position 0 is the prompt's last token."""

    states: torch.Tensor  # (positions, layers, hidden size), each of unit root mean square
    forecast: Forecast


class Features(NamedTuple):
    states: torch.Tensor  # (paths, layers, POOLS, hidden size)
    confidence: torch.Tensor  # (paths, CONFIDENCES)

    @classmethod
    def joined(cls, parts: Sequence[Self]) -> Self:
        return cls(*map(torch.cat, zip(*parts, strict=True)))


def pooled(trace: Trace, solution: Sequence[int]) -> Features:
    """The features of one path. The trace may stop before the solution's last token is read."""
    states, count = trace.states.float(), len(solution)
    tokens, logprobs, certainty = (part[:count].to(states.device) for part in trace.forecast)
    entropy = -(logprobs.exp() * logprobs).sum(dim=-1)

    # Each state is weighted by the doubt at the token that it has just read.
    doubt = torch.cat([entropy.new_zeros(1), entropy])[: len(states)] + LEAST_DOUBT
    pools = {
        "mean": states.mean(dim=0),
        "doubt": torch.tensordot(doubt / doubt.sum(), states, dims=1),
        "last": states[-1],
    }
    confidence = states.new_zeros(len(CONFIDENCES))
    if count:
        # A token outside the likeliest counts as the least of those.
        picked = tokens == torch.tensor(solution, device=states.device)[:, None]
        logprob = torch.where(picked, logprobs, logprobs[:, -1:]).amax(dim=-1)
        confidence = torch.stack(
            [
                *(logprob.mean(), logprob.min(), logprob.sum(), entropy.mean(), entropy.max()),
                *(certainty.mean(), certainty.min(), -logprobs.mean()),
                states.new_tensor(math.log(count)),
            ]
        )
    return Features(torch.stack([pools[name] for name in POOLS], dim=1)[None], confidence[None])
