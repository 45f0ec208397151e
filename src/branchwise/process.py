"""Settings for a process that is ours alone: a stage, or the command line."""

import atexit
import gc


def collect_garbage_rarely() -> None:
    """Imports and trees make millions of objects that stay, so most collections are wasted."""
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
