"""Verifier-guided search over a language model's reasoning steps.

The names in `__all__` are the public API. They load on first use, so that importing the package
costs nothing.
"""

import importlib
import os
from typing import TYPE_CHECKING, Any

# Our libraries report usage to their makers unless told not to.
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")
os.environ.setdefault("GX_ANALYTICS_ENABLED", "false")
os.environ.setdefault("DVC_NO_ANALYTICS", "1")
os.environ.setdefault("DO_NOT_TRACK", "1")
os.environ.setdefault("PREFECT_SERVER_ANALYTICS_ENABLED", "false")
os.environ.setdefault("PREFECT_CLOUD_ENABLE_ORCHESTRATION_TELEMETRY", "false")
os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")

if TYPE_CHECKING:
    from branchwise.errors import InputError
    from branchwise.search.node import Node
    from branchwise.search.tree import Tree
    from branchwise.solver.results import Candidate, Result
    from branchwise.solver.solver import Solver
    from branchwise.tasks.grader import Grader
    from branchwise.tasks.problem import Problem
    from branchwise.tasks.task import Task

__all__ = [
    "Candidate",
    "Grader",
    "InputError",
    "Node",
    "Problem",
    "Result",
    "Solver",
    "Task",
    "Tree",
]

_HOMES = {
    "Candidate": "solver.results",
    "Grader": "tasks.grader",
    "InputError": "errors",
    "Node": "search.node",
    "Problem": "tasks.problem",
    "Result": "solver.results",
    "Solver": "solver.solver",
    "Task": "tasks.task",
    "Tree": "search.tree",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'branchwise' has no attribute '{name}'")
    return getattr(importlib.import_module(f"branchwise.{_HOMES[name]}"), name)
