"""Runs a command, and ends it and all below it as soon as its own standard input closes.

The flow holds the other end of that pipe, so even a flow that is killed leaves nothing running.
"""

import contextlib
import os
import signal
import subprocess
import sys
import threading

import psutil


def _end_all_at_end_of_input() -> None:
    os.read(0, 1)
    for child in psutil.Process().children(recursive=True):  # some have sessions of their own
        with contextlib.suppress(psutil.NoSuchProcess):
            child.kill()
    os.killpg(0, signal.SIGKILL)


if __name__ == "__main__":
    command = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL)
    threading.Thread(target=_end_all_at_end_of_input, daemon=True).start()
    sys.exit(command.wait())
