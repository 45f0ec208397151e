"""Small arrays, from the host to a device."""

from typing import Any

import numpy as np
import torch


def sent(numbers: Any, device: torch.device) -> torch.Tensor:
    """As 64-bit integers, and without waiting for what a GPU is still computing.

    CUDA has copied memory that is not pinned by the time it returns, so that may be freed.
    """
    return torch.from_numpy(np.asarray(numbers, np.int64)).to(device, non_blocking=True)
