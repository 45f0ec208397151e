"""Fitting one linear readout of a probe: a logistic regression that also learns to rank."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch
from torch.nn.functional import binary_cross_entropy_with_logits

from branchwise.reports.statistics import within_auroc
from branchwise.training.losses import Pairs, minimise, platt
from branchwise.verifiers.features import CONFIDENCES
from branchwise.verifiers.probe import Readout

# Among thousands of inputs under one penalty, the few confidences would get too little weight.
CONFIDENCE_BOOST = 15.0
LEAST_SCALE = 1e-3
SPREAD_PENALTY = 1e-2


@dataclass
class Examples:
    inputs: torch.Tensor  # (paths, inputs)
    labels: torch.Tensor  # from 0 to 1
    groups: Sequence[Hashable]  # paths are ranked against others of their group
    pairs: Pairs = field(init=False)

    def __post_init__(self) -> None:
        self.pairs = Pairs.of(self.labels, self.groups)


def standardise(readout: Readout, train: Examples, validation: Examples) -> None:
    """Sets the readout's centre and scale from `train`, and applies them to both."""
    scale, readout.centre = torch.std_mean(train.inputs, dim=0, correction=0)
    readout.scale = scale.clamp(min=LEAST_SCALE)
    readout.scale[-len(CONFIDENCES) :] /= CONFIDENCE_BOOST
    for examples in (train, validation):
        examples.inputs = readout.standardised(examples.inputs)


def log_odds(readout: Readout, examples: Examples) -> torch.Tensor:
    return examples.inputs @ readout.mean.weight[0] + readout.mean.bias


def regress(
    readout: Readout, examples: Examples, targets: torch.Tensor, penalty: float, ranking: float
) -> float:
    """Starts from the readout's weights, so that a path of falling penalties is cheap."""

    def loss() -> torch.Tensor:
        predicted = log_odds(readout, examples)
        misfit = binary_cross_entropy_with_logits(predicted, targets)
        size = readout.mean.weight.square().sum()
        return misfit + ranking * examples.pairs.loss(predicted) + penalty / 2 * size

    return minimise([*readout.mean.parameters()], loss)


@torch.no_grad()
def merit(readout: Readout, examples: Examples) -> tuple[float, float]:
    """How well it ranks within groups; and to break ties, how well it predicts."""
    predicted, labels = log_odds(readout, examples), examples.labels
    ranked = within_auroc(predicted.tolist(), labels.tolist(), examples.groups)
    misfit = binary_cross_entropy_with_logits(predicted, labels, reduction="sum")
    return 0.5 if ranked is None else ranked, -float(misfit)


@torch.no_grad()
def calibrate(readout: Readout, examples: Examples) -> None:
    slope, shift = platt(log_odds(readout, examples), examples.labels)
    readout.mean.weight.mul_(slope)
    readout.mean.bias.mul_(slope).add_(shift)


def cancel_prior(readout: Readout, examples: Examples) -> None:
    """UVM's learned branch: it removes the prior's spread on inputs like these, and no others."""

    def loss() -> torch.Tensor:
        spread = readout(examples.inputs)[1]
        return spread.square().sum(dim=1).mean() + SPREAD_PENALTY * readout.learned.square().sum()

    minimise([readout.learned], loss)
