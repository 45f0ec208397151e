"""Running evaluations, and storing their results."""

import re
from collections.abc import Mapping

from branchwise.errors import InputError
from branchwise.files import Row, atomic
from branchwise.journal import Journal
from branchwise.labelling.outcomes import Outcomes
from branchwise.pipeline import layout
from branchwise.pipeline.evaluations import Evaluation
from branchwise.pipeline.params import Params, SearchRun
from branchwise.reports.runs import save_run
from branchwise.solver.resuming import solve_resumably
from branchwise.solver.solver import Solver
from branchwise.tasks.registry import load_task
from branchwise.tasks.splits import task_of_split
from branchwise.tasks.store import load_problems


def evaluate(params: Params, plan: Mapping[str, Evaluation]) -> None:
    # All are searched before any is stored, so that shards take part in all.
    searched = {name: _search(params, name, evaluation) for name, evaluation in plan.items()}
    task = load_task(params.task)
    rewards = None if task.checkable else Outcomes(task, params.reward_in(), []).rewards
    for name, (about, journals) in searched.items():
        run = SearchRun.parse(plan[name].settings)
        equivalent = task_of_split(run.split, task).grader.equivalent
        with atomic(plan[name].folder) as folder:
            save_run(folder, about, journals, equivalent, run.save_trees, rewards)


def _search(params: Params, name: str, evaluation: Evaluation) -> tuple[Row, dict[int, Journal]]:
    run = SearchRun.parse(evaluation.settings)
    arguments = params.solver_arguments(evaluation.settings, verifiers=evaluation.verifiers)
    solver = Solver(evaluation.policy, **arguments)
    solver.task.grader = task_of_split(run.split, solver.task).grader
    problems = load_problems(layout.PROBLEMS / f"{run.split}.jsonl")
    if not (problems := [p for p in problems if re.search(run.only or "", p.question)]):
        raise InputError(f"searches.{name}.only: no question of {run.split} matches")

    # The journals are kept, so that a run is not searched again for a verifier that it never uses.
    journals = {}
    for solver.seed in run.seeds or [params.seed]:
        journal = layout.PROGRESS / f"search-{name}" / str(solver.seed)
        journals[solver.seed] = solve_resumably(
            solver, problems, journal, name, run.save_trees, also=[layout.PLUGINS]
        )
    about = {
        "method": run.method,
        "settings": solver.settings.model_dump(mode="json", exclude_unset=True),
        "policy": solver.policy,
        "verifiers": arguments["verifier"],
        "round": evaluation.round,
        "split": run.split,
        "seeds": list(journals),
    }
    return about, journals
