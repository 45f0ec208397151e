"""Trainings of several processes."""

import subprocess
import sys

import pytest

# The abort stands for one in Gloo's threads, which cannot be brought about at will.
PROGRAM = """
import atexit, os, sys
from branchwise.runtime.distributed import distribute, leave_training

distribute(int(sys.argv[1]), fsdp=False)
atexit.register(os._exit, 134)
print("done ", end="")
leave_training()
"""


@pytest.mark.parametrize(("processes", "status"), [(1, 134), (2, 0)])
def test_only_a_process_among_several_skips_the_shutdown(processes, status):
    command = [sys.executable, "-c", PROGRAM, str(processes)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == status
    assert status or done.stdout == "done done "
