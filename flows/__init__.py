"""Prefect flows that run this workspace's DVC stages. `branchwise flows` deploys them."""

import os
from pathlib import Path

# Importing branchwise turns off the telemetry of Prefect, which is imported after it.
from branchwise.pipeline.operating import FlowSettings

ROOT = Path(os.environ.get("BRANCHWISE_WORKSPACE") or Path(__file__).parents[1])


def prefix(settings: FlowSettings) -> str:
    """Of the names of this workspace's pools and deployments."""
    return settings.name or ROOT.resolve().name
