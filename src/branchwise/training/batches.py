"""The order of training examples: at random, but so that a batch needs little padding."""

import itertools
import random
from array import array
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

import numpy as np
from torch.utils.data import Sampler

BATCHES_SORTED_TOGETHER = 16
UNEVEN = 1.2  # the longest example over the mean, from which sorting pays


class ByLength(Sampler[int]):
    def __init__(
        self, lengths: Sequence[int], units: Sequence[Sequence[int]], batch_size: int, seed: int
    ) -> None:
        """The examples of each of the `units` stay together. A batch is that of all processes."""
        self.lengths, self.batch_size, self.seed = lengths, batch_size, seed
        self.units: Any = units or np.arange(len(lengths))[:, None]
        self.epoch = 0

    @staticmethod
    def pays(lengths: Sequence[int]) -> bool:
        return max(lengths) > UNEVEN * fmean(lengths)

    def set_epoch(self, epoch: int) -> None:
        self.epoch = epoch

    def __len__(self) -> int:
        return len(self.lengths)

    def __iter__(self) -> Iterator[int]:
        rng, size = random.Random(f"{self.seed} {self.epoch}"), self.batch_size
        shuffled, order = rng.sample(range(len(self.units)), len(self.units)), array("q")
        for start in range(0, len(shuffled), together := BATCHES_SORTED_TOGETHER * size):
            units = [self.units[number] for number in shuffled[start : start + together]]
            order.extend(itertools.chain(*sorted(units, key=lambda unit: self.lengths[unit[0]])))
        *whole, last = (order[start : start + size] for start in range(0, len(order), size))
        return itertools.chain(*rng.sample(whole, len(whole)), last)
