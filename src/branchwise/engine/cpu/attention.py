"""Attention on a CPU that reads the prefix cache in place, with no copy of its keys and no mask."""

import functools

import numpy as np
import torch

from branchwise.engine.attention import Scoring
from branchwise.engine.cpu.native import call
from branchwise.engine.slot_tables import TableLayout

POOL_DTYPES = (torch.float32, torch.bfloat16)
NO_WINDOW = 1 << 40


class NativeLayout(TableLayout):
    @functools.cached_property
    def _places(self) -> torch.Tensor:
        """(tokens, 2): each token's row in the table, and its position."""
        places = [(run.row, run.position + at) for run in self.runs for at in range(run.length)]
        return torch.from_numpy(np.array(places, dtype=np.int64))

    def attend(self, query: torch.Tensor, pool: torch.Tensor, scoring: Scoring) -> torch.Tensor:
        (heads, tokens, size), key_heads = query.shape, pool.shape[2]
        queries = query.transpose(0, 1).float()
        if queries.stride()[1:] != (size, 1):
            queries = queries.contiguous()
        outputs = queries.new_empty(tokens, heads, size)
        sinks = None if scoring.sinks is None else scoring.sinks.float()
        if not call(
            "attend",
            *(queries, pool, outputs, self.table, self._places, sinks, tokens, queries.stride(0)),
            *(key_heads, heads // key_heads, size, pool.dtype == torch.bfloat16),
            *(self.table.shape[1], scoring.window or NO_WINDOW, scoring.scale, scoring.cap or 0),
        ):
            raise MemoryError
        return outputs.to(query.dtype)
