"""Settings for a process that is ours alone: a stage, or the command line."""

import atexit
import ctypes
import gc
import os
import platform
from pathlib import Path

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def tune_process() -> None:
    """Call it before the first tensor is made."""
    # Imports and trees make millions of objects that stay, so most collections are wasted.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Idle OpenMP threads spin so long that two processes on the same cores all but stop.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    # Attention reads the prefix cache all over, and with small pages waits on address lookups.
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    # glibc would hand each freed tensor back to the kernel, and fault the next one in again.
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 256 << 20)
        ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 32 << 20)
