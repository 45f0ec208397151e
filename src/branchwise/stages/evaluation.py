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
from branchwise.solver.resuming import solve_resumably
from branchwise.solver.solver import Solver
from branchwise.solver.trees import KeepTree
from branchwise.tasks.registry import load_task
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import Evaluation
from branchwise.workspace.sections import SearchRun
from branchwise.workspace.solving import replay_stored, stage_solver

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


def _evaluate(
    params: Params, name: str, evaluation: Evaluation, scratch: Path, last: Solver | None
) -> Searched:
    run = SearchRun.parse(evaluation.settings)
    arguments = params.solver_arguments(evaluation.settings, verifiers=evaluation.verifiers)
    problems = load_problems(layout.PROBLEMS / f"{run.split}.jsonl")
    if run.file_budget and evaluation.stands_for:
        whole = load_problems(layout.PROBLEMS / f"{evaluation.stands_for}.jsonl")
        arguments["file_budget"] = max(1, run.file_budget * len(problems) // len(whole))
    if not (problems := [p for p in problems if re.search(run.only or "", p.question)]):
        raise InputError(f"searches.{name}.only: no question of {run.split} matches")
    solver = stage_solver(params, evaluation.policy, arguments, params.seed, run.split)
    solver = solver.after(last) if last else solver
    if evaluation.policy == layout.POLICY:
        replay_stored(solver, params, run.split)

    keep_trees: KeepTree = run.save_trees or "without candidates"
    journals = {
        seed: solve_resumably(
            solver.variant(seed), problems, scratch / name / str(seed), name, keep_trees
        )
        for seed in run.seeds or [params.seed]
    }
    unset = set() if "keep_draws" in arguments else {"keep_draws"}
    about = {
        "method": run.method,
        "settings": solver.settings.model_dump(mode="json", exclude_unset=True, exclude=unset),
        "policy": solver.policy,
        "verifiers": arguments["verifier"],
        "round": evaluation.round,
        "split": run.split,
        "seeds": list(journals),
    }
    return Searched(about, journals, solver)
