"""The head that turns a backbone's last hidden state into a value, and optionally a posterior."""

import math

import torch
from torch import nn

from branchwise.models.cards import Uncertainty


class ValueHead(nn.Module):
    """UVM's equation 8: v = x·b + x(uW + p₀W₀)ζ. Without uncertainty, only the first term."""

    prior: torch.Tensor

    def __init__(self, hidden_size: int, uncertainty: Uncertainty | None = None) -> None:
        super().__init__()
        self.uncertainty = uncertainty
        self.mean = nn.Linear(hidden_size, 1)
        nn.init.zeros_(self.mean.weight)
        nn.init.zeros_(self.mean.bias)
        if uncertainty:
            shape = (hidden_size, uncertainty.components)
            self.learned = nn.Parameter(torch.zeros(shape))
            # A buffer, so that it is saved but never trained. Hidden states of unit scale get a
            # prior standard deviation of about p₀.
            self.register_buffer("prior", torch.randn(shape) / math.sqrt(math.prod(shape)))

    def forward(self, hidden: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The mean (...,), and the spread (..., components) that an index ζ is multiplied by."""
        with torch.autocast(hidden.device.type, enabled=False):
            hidden = hidden.float()
            mean = self.mean(hidden).squeeze(-1)
            if self.uncertainty is None:
                return mean, None
            weights = self.uncertainty.u * self.learned + self.uncertainty.p0 * self.prior
            return mean, hidden.detach() @ weights  # no gradient into the backbone


def value_loss(
    mean: torch.Tensor, spread: torch.Tensor | None, target: torch.Tensor
) -> torch.Tensor:
    """Squared error a position. With a spread, it is UVM's equation 4 in closed form."""
    error = (mean - target) ** 2
    return error if spread is None else error + (spread**2).mean(dim=-1)
