"""Settings for a process that is ours alone: a stage, or the command line."""

import atexit
import gc
import os
from pathlib import Path


def tune_process() -> None:
    """Call it before the first tensor is made."""
    # Imports and trees make millions of objects that stay, so most collections are wasted.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    # Attention reads the prefix cache all over, and with small pages waits on address lookups.
    if Path("/sys/kernel/mm/transparent_hugepage").is_dir():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
