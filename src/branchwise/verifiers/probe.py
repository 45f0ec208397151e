"""A probe: a verifier that is only a readout of the policy's own hidden states."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

import torch
from safetensors.torch import save_file
from torch import nn

from branchwise.models.cards import POOLINGS, Pooling, Uncertainty, VerifierCard
from branchwise.verifiers.features import CONFIDENCES, Features
from branchwise.verifiers.heads import HEAD, ValueHead, load_head

DISTANCE_MEAN, DISTANCE_DEVIATION = 0.8, 0.6  # of the absolute value of a standard normal
# It takes a spread of log-odds to one of chances. The slope at the score itself would hide the
# doubt about a strange path that the readout is sure of.
SIGMOID_SLOPE = 1 / 4


def flattened(features: Features, pools: Sequence[Pooling]) -> torch.Tensor:
    """(paths, inputs): the states, and then the confidences."""
    states = features.states[:, :, [POOLINGS.index(pool) for pool in pools]]
    return torch.cat([states.flatten(1).float(), features.confidence], dim=1)


class Readout(ValueHead):
    """A value head on standardised inputs. Its mean is a log-odds."""

    centre: torch.Tensor
    scale: torch.Tensor

    def __init__(self, states: int, uncertainty: Uncertainty | None) -> None:
        super().__init__(2 * states + len(CONFIDENCES), uncertainty)
        self.states = states
        self.register_buffer("centre", torch.zeros(states + len(CONFIDENCES)))
        self.register_buffer("scale", torch.ones(states + len(CONFIDENCES)))

    def standardised(self, inputs: torch.Tensor) -> torch.Tensor:
        """With each state's distance from its usual value too, as mistakes stray either way."""
        inputs = (inputs - self.centre).div_(self.scale)
        distances = inputs[:, : self.states].abs().sub_(DISTANCE_MEAN).div_(DISTANCE_DEVIATION)
        return torch.cat([inputs, distances], dim=1)


class Probe(nn.Module):
    """Finished solutions have a readout of their own, as their last states look unlike others."""

    def __init__(self, card: VerifierCard) -> None:
        super().__init__()
        assert card.probe
        self.card, self.reads = card, card.probe
        size = len(self.reads.layers) * len(self.reads.pools) * self.reads.hidden_size
        self.step = Readout(size, card.uncertainty)
        self.solution = Readout(size, card.uncertainty)

    def forward(
        self, features: Features, finished: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Each path's value in the score range, and its spread if there is uncertainty."""
        inputs, (low, high) = flattened(features, self.reads.pools), self.card.score_range
        step, step_spread = self.step(self.step.standardised(inputs))
        solution, spread = self.solution(self.solution.standardised(inputs))
        value = low + (high - low) * torch.where(finished, solution, step).double().sigmoid()
        if spread is None:
            return value, None
        spread = torch.where(finished[:, None], spread, step_spread)
        return value, (high - low) * SIGMOID_SLOPE * spread

    def save(self, folder: Path) -> None:
        self.card.save(folder)
        save_file(self.state_dict(), folder / HEAD)

    @classmethod
    def load(cls, folder: str | Path) -> Self:
        probe = cls(VerifierCard.load(folder))
        load_head(probe, folder)
        return probe.eval()
