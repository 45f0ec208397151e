"""Small arrays, between the host and a device, without waiting for the device."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch


def sent(numbers: Any, device: torch.device) -> torch.Tensor:
    """As 64-bit integers, and without waiting for what a GPU is still computing.

    CUDA has copied memory that is not pinned by the time it returns, so that may be freed.
    """
    return torch.from_numpy(np.asarray(numbers, np.int64)).to(device, non_blocking=True)


def fetched(*tensors: torch.Tensor) -> Callable[[], list[list[Any]]]:
    """Gives them as lists. That waits until they are computed, and not for any later work."""
    copies = [one.to("cpu", non_blocking=one.is_cuda) for one in tensors]
    device = tensors[0].device
    copied = torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None

    def lists() -> list[list[Any]]:
        if copied:
            copied.synchronize()
        return [one.tolist() for one in copies]

    return lists
