"""The one way in which a stage becomes several processes: it forks, before it loads a model."""

import os
import signal
import sys

from branchwise.runtime.process import die_with


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def fork_workers(count: int) -> int | None:
    """Returns its number in each worker, and None in the caller once all have ended well.

    Each gets its share of the cores. If one fails, the others are ended, and so is the caller.
    """
    parent, workers = os.getpid(), set()
    threads = max(1, usable_cores() // count)
    for number in range(count):
        if worker := os.fork():
            workers.add(worker)
            continue
        die_with(parent)
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = str(threads)
        if torch := sys.modules.get("torch"):
            torch.set_num_threads(threads)
        return number
    failure = 0
    while workers:
        ended, status = os.wait()
        if ended in workers:
            workers.remove(ended)
            if status and not failure:
                failure = max(os.waitstatus_to_exitcode(status), 1)
                for worker in workers:
                    os.kill(worker, signal.SIGKILL)
    if failure:
        sys.exit(failure)  # the worker has said why
    return None
