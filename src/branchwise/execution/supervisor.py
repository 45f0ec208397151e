"""Runs a command, and ends it and all below it as soon as its own standard input closes.

The flow holds the other end of that pipe, so even a flow that is killed leaves nothing running.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time

import psutil

SECONDS_TO_DIE = 30  # a process that waits for a device may never


def _end_all_at_end_of_input(ending: threading.Lock) -> None:
    os.read(0, 1)
    with ending:
        children = psutil.Process().children(recursive=True)  # some have sessions of their own
        for child in children:
            with contextlib.suppress(psutil.NoSuchProcess):
                child.kill()
        # A killed process takes a while to give up its memory, and our locks stand for that.
        deadline = time.monotonic() + SECONDS_TO_DIE
        while any(map(_is_alive, children)) and time.monotonic() < deadline:
            time.sleep(0.01)
        os.killpg(0, signal.SIGKILL)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return process.status() not in (psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD)
    except psutil.NoSuchProcess:
        return False


def main() -> None:
    command, ending = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL), threading.Lock()
    threading.Thread(target=_end_all_at_end_of_input, args=[ending], daemon=True).start()
    status = command.wait()
    with ending:
        sys.exit(status)


if __name__ == "__main__":
    main()
