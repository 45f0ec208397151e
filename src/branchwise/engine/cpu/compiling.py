"""Kernels: functions that Numba compiles for this processor on first use, and keeps on disk."""

import functools
import pickle
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
import numpy as np
import torch

from branchwise.files import fingerprint

Array = np.ndarray
# Sums may be reordered, so that loops are vectorised. A row's order never depends on other rows.
OPTIONS = {"fastmath": True, "error_model": "numpy", "nogil": True}
_VERSION = fingerprint(*sorted(Path(__file__).parent.glob("*.py")))
_told = threading.local()  # as Numba's count of threads is


def inlined(function: Callable[..., Any]) -> Any:
    """A part of kernels. It is compiled into each caller, whose constants become its own."""
    return numba.njit(forceinline=True, no_cpython_wrapper=True, **OPTIONS)(function)


def kernel(function: Callable[..., None]) -> Callable[..., None]:
    """It is called with tensors, which it sees as arrays, and runs on as many threads as torch."""
    # Numba would notice a change only to the kernel's own file, and not to its parts.
    function.__qualname__ += _VERSION
    compiled = numba.njit(parallel=True, **OPTIONS)(function)
    with suppress(RuntimeError):  # if no folder can be written to, each process compiles it
        compiled.enable_caching()

    @functools.wraps(function)
    def call(*given: Any) -> None:
        _follow_torch()
        arguments = [as_array(one) if isinstance(one, torch.Tensor) else one for one in given]
        try:
            compiled(*arguments)
        except (EOFError, pickle.UnpicklingError):  # the stored code is damaged
            compiled.recompile()
            compiled(*arguments)

    return call


def as_array(tensor: torch.Tensor) -> Array:
    """Its own memory. For bfloat16, which numpy lacks, that is seen as int16."""
    tensor = tensor.detach() if tensor.requires_grad else tensor
    return (tensor.view(torch.int16) if tensor.dtype is torch.bfloat16 else tensor).numpy()


def _follow_torch() -> None:
    if (threads := torch.get_num_threads()) != getattr(_told, "threads", None):
        numba.set_num_threads(min(threads, numba.config.NUMBA_NUM_THREADS))
        torch.set_num_threads(threads)  # Numba's start resets OpenMP, which the two share
        _told.threads = threads
