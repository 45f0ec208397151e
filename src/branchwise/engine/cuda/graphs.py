"""CUDA graphs for decoding: a step's hundreds of kernels are launched by one call."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

MOST_ROWS = 2048  # in larger batches, the launches are a small part of the time
LEAST_STRIDE = 32

Step = Callable[[torch.Tensor], list[torch.Tensor]]  # from a row of integers for each token
Replay = Callable[[], list[torch.Tensor]]


def padded_size(rows: int) -> int:
    """Small batches double, and large ones take four strides to do so."""
    power = 1 << (rows - 1).bit_length()
    return min(power, rows + -rows % max(LEAST_STRIDE, power // 8))


class Graphs:
    """One for each padded size. They hold addresses, so clear them when a pool or table moves."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._recorded: dict[int, tuple[torch.Tensor, Replay]] = {}
        self._memory: Any = None
        self._stream: Any = None

    def __call__(self, step: Step, inputs: torch.Tensor) -> list[torch.Tensor]:
        """The step's outputs, which last until the next call."""
        count, size = len(inputs), padded_size(len(inputs))
        # Spare rows repeat the first, and so write the same values to the same slot.
        inputs = torch.cat([inputs, inputs[:1].expand(size - count, -1)])
        if size not in self._recorded:
            fixed = inputs.clone()
            self._recorded[size] = fixed, self.record(lambda: step(fixed))
        fixed, replay = self._recorded[size]
        fixed.copy_(inputs)
        return [output[:count] for output in replay()]

    def clear(self) -> None:
        self._recorded, self._memory = {}, None

    def record(self, work: Replay) -> Replay:
        with torch.cuda.device(self._device):
            work()  # which compiles kernels and makes handles
            # A step that waits for the device, as some mixtures of experts do, cannot be recorded.
            mode = torch.cuda.get_sync_debug_mode()
            with warnings.catch_warnings(action="ignore"):  # that this mode is a prototype
                torch.cuda.set_sync_debug_mode("error")
            try:
                work()
            finally:
                torch.cuda.set_sync_debug_mode(mode)
            # torch's own stream for this stays on the first device that it was used for. And cuBLAS
            # keeps a workspace for each stream, which must not lie in another model's graphs.
            graph, self._stream = torch.cuda.CUDAGraph(), self._stream or torch.cuda.Stream()
            torch._C._cuda_clearCublasWorkspaces()
            with torch.cuda.graph(graph, self._memory, self._stream, "thread_local"):
                outputs = work()
            torch._C._cuda_clearCublasWorkspaces()
        self._memory = graph.pool()

        def replay() -> list[torch.Tensor]:
            graph.replay()
            return outputs

        return replay
