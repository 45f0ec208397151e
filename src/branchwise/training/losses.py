"""What verifiers of both backbones minimise, and the calibration that follows it."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, Self

import torch
from torch.nn.functional import binary_cross_entropy_with_logits, softplus

MOST_ITERATIONS = 100
PLATT_PRIOR = 1.0  # pulls the slope to 1 and the shift to 0, about as hard as a few examples


class Pairs(NamedTuple):
    """Every better and worse example of one group. Each group that has any weighs the same."""

    better: torch.Tensor
    worse: torch.Tensor
    weights: torch.Tensor

    @classmethod
    def of(cls, labels: torch.Tensor, groups: Sequence[Hashable]) -> Self:
        members = defaultdict(list)
        for index, group in enumerate(groups):
            members[group].append(index)
        found, weights = [torch.empty(0, 2, dtype=torch.long)], [torch.empty(0)]
        for own in map(torch.tensor, members.values()):
            grades = labels[own].cpu()
            if count := len(pairs := own[(grades[:, None] > grades).nonzero()]):
                found.append(pairs)
                weights.append(torch.full([count], 1 / count))
        better, worse = torch.cat(found).to(labels.device).unbind(dim=1)
        return cls(better, worse, torch.cat(weights).to(labels.device) / max(len(found) - 1, 1))

    def loss(self, log_odds: torch.Tensor) -> torch.Tensor:
        """The logistic ranking loss. Knowing which problems are hard does nothing for it."""
        return softplus(log_odds[self.worse] - log_odds[self.better]) @ self.weights


def minimise(weights: Sequence[torch.Tensor], loss: Callable[[], torch.Tensor]) -> float:
    """For convex losses, which need no learning rate. Returns the least value."""
    optimiser = torch.optim.LBFGS(
        weights, max_iter=MOST_ITERATIONS, tolerance_change=1e-6, line_search_fn="strong_wolfe"
    )

    def closure() -> torch.Tensor:
        optimiser.zero_grad()
        (value := loss()).backward()
        return value

    with torch.enable_grad():
        optimiser.step(closure)
    return float(loss().detach())


def platt(log_odds: torch.Tensor, labels: torch.Tensor) -> tuple[float, float]:
    """The slope and shift after which a sigmoid gives the chance of being right (Platt 1999).

    The slope stays positive, so calibration never changes a ranking.
    """
    log_odds, labels = log_odds.detach().double().cpu(), labels.double().cpu()
    fitted = torch.zeros(2, dtype=torch.float64, requires_grad=True)  # log slope, and shift

    def loss() -> torch.Tensor:
        adjusted = fitted[0].exp() * log_odds + fitted[1]
        misfit = binary_cross_entropy_with_logits(adjusted, labels, reduction="sum")
        return misfit + PLATT_PRIOR / 2 * fitted.square().sum()

    minimise([fitted], loss)
    return float(fitted[0].detach().exp()), float(fitted[1].detach())
