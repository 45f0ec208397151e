"""Solvers as a workspace's stages have them: on its models, with its store of draws."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from branchwise.files import Row
from branchwise.models.cards import PolicyCard
from branchwise.solver import escalation
from branchwise.solver.given import resolve_task
from branchwise.solver.solver import Solver
from branchwise.tasks.splits import task_of_split
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.sections import main_tier


def keeping_draws(settings: Mapping[str, Any], root: Path = Path()) -> dict[str, Any]:
    is_set = settings.get("keep_draws") is not None
    return {**settings} if is_set else {**settings, "keep_draws": str(root / layout.DRAWS)}


def stage_solver(
    params: Params, policy: Path, settings: Mapping[str, Any], seed: int, split: str = "train"
) -> Solver:
    """It poses questions as the policy was trained, and grades them as `split` asks.

    A model from outside the workspace is asked as the base model is.
    """
    is_own = layout.is_output(str(policy)) or policy.is_relative_to(layout.PROGRESS)
    card = PolicyCard.find(policy if is_own else layout.BASE)
    task = resolve_task({"most_ungraded": params.task.most_ungraded}, [card])
    task.grader = task_of_split(split, task).grader
    return Solver(policy, task=task, seed=seed, **keeping_draws(settings))


def escalating(settings: Mapping[str, Any], solver_of: Callable[[Row], Solver]) -> Solver:
    """Of an entry whose tiers are spelled out, or else just `solver_of` its settings."""
    if not (tiers := settings.get("escalate")):
        return solver_of(dict(settings))
    whole = {key: settings[key] for key in escalation.KEYS if key in settings}
    solvers = {name: solver_of(own) for name, own in tiers.items()}
    return Solver.escalating(solvers, main_tier(tiers), **whole)


def replay_stored(solver: Solver, params: Params, split: str, root: Path = Path()) -> None:
    """Put the draws that the pipeline has of a split into the solver's store, if they are its."""
    from branchwise.data import pools

    if split in params.pools:
        pools.fill_from_pool(solver, root / layout.POOLS / split, split)
    elif (root / layout.ROLLOUTS).is_file():
        pools.fill_store(solver, root / layout.ROLLOUTS, root / layout.STATES, split)
