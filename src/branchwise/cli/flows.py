"""`branchwise flows`."""

import os
import sys
from importlib.util import find_spec

from branchwise.cli import options
from branchwise.errors import InputError, needs_extra
from branchwise.workspace.template import check_current


def run_flows(port: int, worker: str | None) -> None:
    if worker and not {*worker.split(",")} <= {"cpu", "gpu"}:
        raise InputError(f"--worker {worker}: expected cpu, gpu or cpu,gpu")
    root = options.required_workspace().root
    with needs_extra("flows", "flows"):
        if not find_spec("prefect"):
            raise ModuleNotFoundError(name="prefect")
    check_current(root)
    os.chdir(root)

    from branchwise.flows.start import main

    sys.exit(main(port, worker or ""))
