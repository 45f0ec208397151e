"""Prefect flows that run a workspace's DVC stages. `branchwise flows` deploys them."""

import os
import secrets
import sys
from pathlib import Path

from branchwise.errors import plain_errors
from branchwise.plugins import resolve
from branchwise.runtime.process import silence_telemetry
from branchwise.workspace.settings import FlowSettings

WORKSPACE_VARIABLE = "BRANCHWISE_WORKSPACE"  # Prefect starts a run in a folder of its own
API, LOGIN = "PREFECT_API_URL", "PREFECT_API_AUTH_STRING"
FLOWS = {
    "pipeline": "branchwise.flows.pipeline:pipeline",
    "iterate": "branchwise.flows.pipeline:iterate",
    "evaluate": "branchwise.flows.evaluate:evaluate",
    "retrain": "branchwise.flows.retrain:retrain",
}


def run(name: str, **parameters: object) -> None:
    """Run a flow once, in this process."""
    silence_telemetry()
    if not (os.environ.get(API) or os.environ.get(LOGIN)):  # Prefect may start a server for the run
        require_login(new_login())
    from prefect.exceptions import FailedRun

    with plain_errors():
        try:
            resolve("flow", name, FLOWS)(**parameters)
        except FailedRun as verdict:  # as of the gate, which is no fault of the program
            sys.exit(str(verdict))


def new_login() -> str:
    return f"branchwise:{secrets.token_urlsafe()}"


def require_login(login: str) -> None:
    """Of a server that this process starts. Whoever reaches one without a login can run code."""
    os.environ["PREFECT_SERVER_API_AUTH_STRING"] = os.environ[LOGIN] = login


def workspace_root() -> Path:
    return Path(os.environ.get(WORKSPACE_VARIABLE) or Path.cwd())


def prefix(settings: FlowSettings) -> str:
    """Of the names of this workspace's pools and deployments."""
    return settings.name or workspace_root().resolve().name
