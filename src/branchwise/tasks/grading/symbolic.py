"""math-verify, in a process of its own.

Its time limit needs the main thread, and cannot interrupt arithmetic on a huge power. A process
can be asked from any thread, and killed.
"""

import atexit
import functools
import json
import queue
import subprocess
import sys
import threading
from pathlib import Path

from branchwise.tasks.ungraded import Ungraded

# The worker limits its own processor time, so that no verdict depends on the machine's load.
SECONDS_TO_WAIT = 120.0


class _Worker:
    def __init__(self) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", str(Path(__file__).with_name("symbolic_worker.py"))],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
        )
        self._replies: queue.Queue[str] = queue.Queue()
        threading.Thread(target=self._listen, daemon=True).start()
        atexit.register(self.close)
        if self._replies.get(timeout=SECONDS_TO_WAIT) != "ready":
            raise RuntimeError("math-verify did not start; check `python -c 'import math_verify'`")

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as replies:
            for reply in replies:
                self._replies.put(reply.strip())
        self._replies.put("died")

    def compare(self, gold: str, answer: str) -> bool | None:
        """None if the worker gave no verdict in time."""
        try:
            print(json.dumps([gold, answer]), file=self._process.stdin, flush=True)
            return {"True": True, "False": False}.get(self._replies.get(timeout=SECONDS_TO_WAIT))
        except (queue.Empty, BrokenPipeError):
            return None

    def close(self) -> None:
        atexit.unregister(self.close)
        self._process.kill()
        self._process.wait()


_idle: queue.LifoQueue[_Worker] = queue.LifoQueue()


def symbolically_equal(gold: str, answer: str) -> bool:
    """Whether two LaTeX answers are the same. Raises Ungraded if math-verify cannot tell."""
    if (verdict := _compared(gold, answer)) is None:
        raise Ungraded("math-verify crashed, or ran out of time")
    return verdict


@functools.lru_cache(maxsize=65_536)
def _compared(gold: str, answer: str) -> bool | None:
    try:
        worker = _idle.get_nowait()
    except queue.Empty:
        worker = _Worker()  # one a thread, so that nobody waits behind another's slow answer
    verdict = worker.compare(gold, answer)
    if verdict is None:
        worker.close()
    else:
        _idle.put(worker)
    return verdict
