"""`branchwise flows`, which hands over to the workspace's own flows."""

import os
import sys
from importlib.util import find_spec

from branchwise.cli import options
from branchwise.errors import InputError, needs_extra


def run_flows(port: int, worker: str | None) -> None:
    if worker and not {*worker.split(",")} <= {"cpu", "gpu"}:
        raise InputError(f"--worker {worker}: expected cpu, gpu or cpu,gpu")
    root = options.required_workspace().root
    with needs_extra("flows", "flows"):
        for module in ("prefect", "psutil"):
            if not find_spec(module):
                raise ModuleNotFoundError(name=module)
    os.chdir(root)
    os.execv(sys.executable, [sys.executable, "-m", "flows.start", str(port), worker or ""])
