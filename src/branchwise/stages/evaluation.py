"""Running one search on one split, for the stages that choose and those that measure."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from branchwise.data.outcomes import Outcomes
from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.journal import Journal
from branchwise.rows import SolveRow
from branchwise.solver import escalation
from branchwise.solver.resuming import solve_resumably
from branchwise.solver.solver import Solver
from branchwise.solver.trees import KeepTree
from branchwise.tasks.problem import Problem
from branchwise.tasks.registry import load_task
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import Evaluation
from branchwise.workspace.sections import SearchRun
from branchwise.workspace.solving import escalating, replay_stored, stage_solver

Rewards = Callable[[Sequence[SolveRow]], list[float]]


class Searched(NamedTuple):
    about: Row
    journals: dict[int, Journal]  # by seed
    solver: Solver

    @property
    def rows(self) -> list[SolveRow]:
        return [entry["row"] for journal in self.journals.values() for entry in journal]


def rewards_of(params: Params) -> Rewards | None:
    """For a task whose answers cannot be checked."""
    task = load_task(params.task)
    return None if task.checkable else Outcomes(task, params.reward_in(), []).rewards


def evaluate(params: Params, plan: Mapping[str, Evaluation], scratch: Path) -> dict[str, Searched]:
    """Runs that follow each other on the same models load them once."""
    searched: dict[str, Searched] = {}
    last = None
    for name, evaluation in plan.items():
        searched[name] = _evaluate(params, name, evaluation, scratch, last)
        last = searched[name].solver
    if last:
        last.close()
    return searched


def solver_of(params: Params, evaluation: Evaluation, last: Solver | None = None) -> Solver:
    """It takes over the models of the `last` one, or else closes them."""
    split = SearchRun.parse(evaluation.settings).split

    def plain(settings: Row) -> Solver:
        arguments = params.solver_arguments(settings, verifiers=evaluation.verifiers)
        if arguments.get("file_budget") and evaluation.stands_for:
            own, whole = (len(_problems(one)) for one in (split, evaluation.stands_for))
            arguments["file_budget"] = max(1, arguments["file_budget"] * own // whole)
        policy = Path(settings.get("policy") or evaluation.policy)
        return stage_solver(params, policy, arguments, params.seed, split)

    solver = escalating(evaluation.settings, plain)
    solver = solver.after(last) if last else solver
    for part in solver.parts:
        if Path(part.policy) == layout.POLICY:
            replay_stored(part, params, split)
    return solver


def _problems(split: str) -> list[Problem]:
    return load_problems(layout.PROBLEMS / f"{split}.jsonl")


def _evaluate(
    params: Params, name: str, evaluation: Evaluation, scratch: Path, last: Solver | None
) -> Searched:
    run = SearchRun.parse(evaluation.settings)
    if not (problems := [p for p in _problems(run.split) if re.search(run.only or "", p.question)]):
        raise InputError(f"searches.{name}.only: no question of {run.split} matches")
    solver = solver_of(params, evaluation, last)
    keep_trees: KeepTree = run.save_trees or "without candidates"
    journals = {
        seed: solve_resumably(
            solver.variant(seed), problems, scratch / name / str(seed), name, keep_trees
        )
        for seed in run.seeds or [params.seed]
    }
    about = _about(solver, run)
    if isinstance(run.escalate, dict):
        tiers = {n: _about(t, SearchRun.parse(run.escalate[n])) for n, t in solver.tiers.items()}
        whole = {key: value for key, value in about["settings"].items() if key in escalation.KEYS}
        about = about | {"settings": whole, "tiers": tiers, "price": None}
    about = {key: value for key, value in about.items() if value is not None}
    about |= {"round": evaluation.round, "split": run.split, "seeds": list(journals)}
    return Searched(about, journals, solver)


def _about(solver: Solver, run: SearchRun) -> Row:
    unset = set() if "keep_draws" in run.model_fields_set else {"keep_draws"}
    settings = solver.settings.model_dump(mode="json", exclude_unset=True, exclude=unset)
    return {
        "method": solver.method,
        "settings": settings | ({} if run.thinking is None else {"thinking": run.thinking}),
        "policy": solver.policy,
        "verifiers": [*solver.settings.verifier],
        "price": run.price,
    }
