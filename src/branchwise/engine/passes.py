"""One forward pass over the prefix cache, by the fastest path that agrees with the plain one."""

import importlib.util
from collections.abc import Callable, Sequence
from contextlib import nullcontext

import torch

from branchwise.engine.attention import BlockLayout, Layout, Pending
from branchwise.engine.cpu.attention import NativeLayout, can_read
from branchwise.engine.cuda.graphs import MOST_ROWS, Graphs
from branchwise.engine.sending import sent
from branchwise.engine.slot_tables import LEAST_LENGTH, SlotTables, TableLayout, runs_of
from branchwise.progress import notice

# Of the difference between two paths' outputs, as a share of their size.
TOLERANCES = {torch.float32: 1e-3, torch.float16: 0.02, torch.bfloat16: 0.08}

Outputs = list[torch.Tensor]  # the final hidden states, and then those of any watched layers
Forward = Callable[[torch.Tensor, torch.Tensor, Layout], Outputs]  # tokens, positions


def relative_gap(found: torch.Tensor, expected: torch.Tensor) -> float:
    return float((found.float() - expected.float()).norm() / expected.float().norm().clamp(1e-30))


def agrees(found: torch.Tensor, expected: torch.Tensor, dtype: torch.dtype) -> bool:
    return relative_gap(found, expected) <= TOLERANCES[dtype]


class Passes:
    def __init__(self, pools: list[torch.Tensor], device: torch.device) -> None:
        """`pools` is the cache's own list, whose tensors are replaced as they grow."""
        self._pools, self._device = pools, device
        self._tables, self.graphs = SlotTables(device), Graphs(device)
        self._addresses: tuple[int, ...] = ()
        self.is_on_one_gpu = device.type == "cuda" and all(one.device == device for one in pools)
        has_kernel = self.is_on_one_gpu and importlib.util.find_spec("triton") is not None
        self.fast_paths = ["graphs", "kernel"] if has_kernel else []
        if all(map(can_read, pools)):
            self.fast_paths = ["native"]
        self.checked: set[tuple[str, bool]] = set()  # each path, in decoding and otherwise
        self._checked_width = LEAST_LENGTH

    @property
    def needs_no_mask(self) -> bool:
        return "native" in self.fast_paths or ("kernel", False) in self.checked

    def run(
        self, forward: Forward, pending: Sequence[Pending], tokens: Sequence[int]
    ) -> tuple[torch.Tensor, Outputs]:
        """The new tokens' slots, and the model's outputs for them."""
        slots = [slot for own, start, end in pending for slot in own[start:end]]
        positions = [at for _, start, end in pending for at in range(start, end)]
        ids, places, written = inputs = sent([tokens, positions, slots], self._device)
        decodes = len(tokens) == len(pending)
        # With a wider table, the kernel splits the keys anew.
        if self._tables.table.shape[1] > self._checked_width:
            self._checked_width = self._tables.table.shape[1]
            self.checked -= {(name, True) for name in self.fast_paths}

        def by_table(kind: type[TableLayout]) -> Outputs:
            runs = runs_of(pending, self._tables.extend(pending))
            return forward(ids, places, kind(self._tables.table, runs, written, self._pools))

        def plainly() -> Outputs:
            if len(pending) > 1:
                return forward(ids, places, BlockLayout(pending, self._pools))
            return by_table(TableLayout)

        def by_kernel() -> Outputs:
            from branchwise.engine.cuda.attention import KernelLayout

            return by_table(KernelLayout)

        paths = {"kernel": by_kernel, "native": lambda: by_table(NativeLayout)}
        if decodes and len(tokens) <= MOST_ROWS:
            paths["graphs"] = lambda: self._by_graph(forward, pending, inputs)
        # Triton launches on the current device.
        with torch.cuda.device(self._device) if self._device.type == "cuda" else nullcontext():
            for name in [name for name in self.fast_paths if name in paths]:
                # Checking the native path would leave the plain one's rounding in the cache.
                reference = None if name == "native" or (name, decodes) in self.checked else plainly
                if outputs := self._tried(name, paths[name], reference):
                    self.checked.add((name, decodes))
                    return written, outputs
            return written, plainly()

    def _tried(
        self, name: str, fast: Callable[[], Outputs], plainly: Callable[[], Outputs] | None
    ) -> Outputs | None:
        """A fast path is given up if it ever fails, or differs from `plainly` in its first use."""
        try:
            outputs = fast()
            if not plainly or agrees(outputs[0], plainly()[0], self._pools[0].dtype):
                return outputs
            trouble = "gives other results than the plain path"
        except (torch.OutOfMemoryError, MemoryError):
            raise
        except Exception as error:  # of a compiler, a driver, or a model that cannot be recorded
            trouble = f"failed ({' '.join(str(error).split())[:200]})"
        notice(f"warning: the fast path `{name}` {trouble}, so it is not used")
        self.fast_paths.remove(name)
        return None

    def _by_graph(
        self, forward: Forward, pending: Sequence[Pending], inputs: torch.Tensor
    ) -> Outputs:
        from branchwise.engine.cuda.attention import KernelLayout

        rows = sent(self._tables.extend(pending), self._device)
        table, pools = self._tables.table, self._pools
        addresses = (table.data_ptr(), *table.shape, pools[0].data_ptr(), len(pools[0]))
        if addresses != self._addresses:
            self._addresses = addresses
            self.graphs.clear()

        def step(fixed: torch.Tensor) -> Outputs:
            ids, positions, written, row = fixed.T.contiguous()
            first = torch.arange(len(fixed), device=fixed.device)
            tiles = torch.stack([row, positions, first, torch.ones_like(row)], dim=1)
            return forward(ids, positions, KernelLayout(table, (), written, pools, tiles=tiles))

        return self.graphs(step, torch.vstack([inputs, rows]).T)
