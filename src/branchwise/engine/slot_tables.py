"""Each sequence's slots, kept on the device and extended, so that no pass sends them again."""

import itertools
from array import array
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from branchwise.engine.attention import Layout, Pending, Scoring, attended, attention_dtype
from branchwise.engine.sending import sent

LEAST_ROWS, LEAST_LENGTH = 16, 256


@dataclass(slots=True)
class _Row:
    slots: "array[int]"  # is held, so that no other array can get its id
    number: int
    filled: int = 0


class SlotTables:
    def __init__(self, device: torch.device) -> None:
        self.table = torch.zeros(0, 0, dtype=torch.int32, device=device)
        self._rows: OrderedDict[int, _Row] = OrderedDict()  # the longest unused first

    def extend(self, pending: Sequence[Pending]) -> list[int]:
        """Send the slots that the table lacks. Returns each sequence's row."""
        # Twice the rows, so that a pass for other sequences leaves those being decoded theirs.
        self._grow(2 * len(pending), max(one.end for one in pending))
        rows = [self._rows.pop(id(one.slots), None) for one in pending]
        unused = itertools.count(len(self._rows) + sum(row is not None for row in rows))
        numbers, places, new, width = [], array("i"), array("i"), self.table.shape[1]
        for row, (slots, _, end) in zip(rows, pending, strict=True):
            row = self._rows[id(slots)] = row or _Row(slots, self._free_row(next(unused)))
            numbers.append(row.number)
            places.extend(range(row.number * width + row.filled, row.number * width + end))
            new += slots[row.filled : end]
            row.filled = end
        both = sent(np.stack([places, new]), self.table.device)
        self.table.view(-1)[both[0]] = both[1].int()
        return numbers

    def _free_row(self, unused: int) -> int:
        return unused if unused < len(self.table) else self._rows.popitem(last=False)[1].number

    def _grow(self, rows: int, length: int) -> None:
        height, width = self.table.shape
        taller = max(LEAST_ROWS, 1 << (rows - 1).bit_length(), height)
        wider = max(LEAST_LENGTH, 1 << (length - 1).bit_length(), width)
        if (taller, wider) != (height, width):
            self.table = pad(self.table, (0, wider - width, 0, taller - height))


class Run(NamedTuple):
    """New tokens that follow each other in one sequence."""

    row: int  # in the table
    position: int  # of the first, in its sequence
    first: int  # its place in the flat row
    length: int


class TableLayout(Layout):
    """It gathers one sequence at a time, and is the reference for the kernel."""

    def __init__(
        self,
        table: torch.Tensor,
        runs: Sequence[Run],
        slots: torch.Tensor,
        pools: Sequence[torch.Tensor],
    ) -> None:
        super().__init__(pools)
        self.table, self.runs, self._slots = table, runs, slots
        self._masks: dict[tuple[Run, int | None], torch.Tensor] = {}

    def written(self, device: torch.device) -> torch.Tensor:
        return self._slots.to(device)

    def attend(self, query: torch.Tensor, pool: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        (heads, _, size), key_heads, outputs = query.shape, pool.shape[2], []
        dtype = attention_dtype(pool)
        for run in self.runs:
            start = max(0, run.position + 1 - scoring.window) if scoring.window else 0
            slots = self.table[run.row, start : run.position + run.length].to(pool.device)
            key, value = pool.index_select(0, slots).to(dtype).permute(1, 2, 0, 3)[:, None]
            own = query[:, run.first : run.first + run.length].reshape(1, key_heads, -1, size)
            mask = self._mask(run, start, scoring.window, heads // key_heads, key)
            output = attended(own.to(dtype), key, value, mask, scoring)
            outputs.append(output.reshape(heads, run.length, size).transpose(0, 1))
        return torch.cat(outputs).to(query.dtype)

    def _mask(
        self, run: Run, start: int, window: int | None, groups: int, key: torch.Tensor
    ) -> torch.Tensor | None:
        if run.length == 1:
            return None
        if (run, window) not in self._masks:
            positions = torch.arange(start, run.position + run.length, device=key.device)
            distances = positions[-run.length :, None] - positions
            visible = (distances >= 0) & (distances < (window or len(positions)))
            self._masks[run, window] = torch.where(visible, 0.0, -torch.inf).repeat(groups, 1)
        return self._masks[run, window].to(key)


def runs_of(pending: Sequence[Pending], rows: Sequence[int]) -> list[Run]:
    runs, first = [], 0
    for (_, start, end), row in zip(pending, rows, strict=True):
        runs.append(Run(row, start, first, end - start))
        first += end - start
    return runs
