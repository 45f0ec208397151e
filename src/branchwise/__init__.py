"""Verifier-guided search over a language model's reasoning steps.

The names in `__all__` are the public API. They load on first use, so that importing the package
costs nothing.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from branchwise.api.comparing import compare, save_results
    from branchwise.api.exporting import export_policy, export_verifier
    from branchwise.api.fitting import fit_goal
    from branchwise.api.training import train_policy, train_verifier
    from branchwise.engine.backend import Backend, Reply
    from branchwise.errors import InputError
    from branchwise.search.declaration import method
    from branchwise.search.node import Node
    from branchwise.search.tree import Tree
    from branchwise.solver.results import Candidate, Result
    from branchwise.solver.solver import Solver
    from branchwise.stages.runtime import StageRun
    from branchwise.tasks.grading.grader import Grader
    from branchwise.tasks.problem import Problem
    from branchwise.tasks.task import Task

__all__ = [
    "Backend",
    "Candidate",
    "Grader",
    "InputError",
    "Node",
    "Problem",
    "Reply",
    "Result",
    "Solver",
    "StageRun",
    "Task",
    "Tree",
    "compare",
    "export_policy",
    "export_verifier",
    "fit_goal",
    "method",
    "save_results",
    "train_policy",
    "train_verifier",
]

_HOMES = {
    "Backend": "engine.backend",
    "Candidate": "solver.results",
    "Grader": "tasks.grading.grader",
    "InputError": "errors",
    "Node": "search.node",
    "Problem": "tasks.problem",
    "Reply": "engine.backend",
    "Result": "solver.results",
    "Solver": "solver.solver",
    "StageRun": "stages.runtime",
    "Task": "tasks.task",
    "Tree": "search.tree",
    "compare": "api.comparing",
    "export_policy": "api.exporting",
    "export_verifier": "api.exporting",
    "fit_goal": "api.fitting",
    "method": "search.declaration",
    "save_results": "api.comparing",
    "train_policy": "api.training",
    "train_verifier": "api.training",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'branchwise' has no attribute '{name}'")
    from branchwise.runtime.process import silence_telemetry

    silence_telemetry()
    return getattr(importlib.import_module(f"branchwise.{_HOMES[name]}"), name)
