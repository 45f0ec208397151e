"""The head that turns a backbone's last hidden state into a value, and optionally a posterior."""

import math
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import linear

from branchwise.errors import InputError
from branchwise.models.cards import Uncertainty

HEAD = "head.safetensors"


class ValueHead(nn.Module):
    """UVM's equation 8: v = x·b + x(uW + p₀W₀)ζ. Without uncertainty, only the first term."""

    prior: torch.Tensor

    def __init__(
        self, hidden_size: int, uncertainty: Uncertainty | None = None, width: int | None = None
    ) -> None:
        """With a `width`, the first term has a hidden layer."""
        super().__init__()
        self.uncertainty = uncertainty
        self.inner = nn.Linear(hidden_size, width) if width else None
        self.mean = nn.Linear(width or hidden_size, 1)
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
            read = hidden = hidden.float()
            # FSDP hands over the weights in half precision too.
            if self.inner:
                read = linear(hidden, self.inner.weight.float(), self.inner.bias.float()).relu()
            mean = linear(read, self.mean.weight.float(), self.mean.bias.float()).squeeze(-1)
            if self.uncertainty is None:
                return mean, None
            weights = self.uncertainty.u * self.learned.float() + self.uncertainty.p0 * self.prior
            return mean, hidden.detach() @ weights  # no gradient into the backbone


def load_head(head: nn.Module, folder: str | Path) -> None:
    try:
        head.load_state_dict(load_file(Path(folder, HEAD)))
    except (OSError, SafetensorError, RuntimeError) as error:
        raise InputError(f"{Path(folder, HEAD)} is missing or damaged: {error}") from None


def value_loss(
    mean: torch.Tensor, spread: torch.Tensor | None, target: torch.Tensor
) -> torch.Tensor:
    """Squared error a position. With a spread, it is UVM's equation 4 in closed form."""
    return (mean - target) ** 2 + spread_loss(spread)


def spread_loss(spread: torch.Tensor | None) -> torch.Tensor | float:
    return 0.0 if spread is None else (spread**2).mean(dim=-1)
