"""Evaluate an entry of `searches`."""

import re

from branchwise.pipeline.stage import entry_name, stage
from branchwise.errors import InputError
from branchwise.files import atomic
from branchwise.pipeline import layout
from branchwise.reports.runs import save_run
from branchwise.solver.resuming import solve_resumably
from branchwise.solver.solver import Solver
from branchwise.tasks.splits import task_of_split
from branchwise.tasks.store import load_problems

with stage() as params:
    name = entry_name()
    run = params.run(name)
    arguments = params.solver_arguments(
        params.search | params.searches[name] | {"method": run.method}
    )
    solver = Solver(layout.POLICY, **arguments)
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
        "round": 0,
        "split": run.split,
        "seeds": list(journals),
    }
    with atomic(layout.RUNS / name) as folder:
        save_run(folder, about, journals, solver.task.grader.equivalent, run.save_trees)
