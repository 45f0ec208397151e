"""Search the training problems with the last round's models, and add what is found to its data."""

from pathlib import Path

from branchwise.pipeline.stage import entry_name, held_out_questions, resumable, save_work, stage
from branchwise.files import load_table, write_table
from branchwise.labelling.collecting import collect
from branchwise.labelling.outcomes import Outcomes
from branchwise.pipeline import layout
from branchwise.pipeline.rounds import Home
from branchwise.pipeline.validation import label_suite, validate
from branchwise.solver.solver import Solver
from branchwise.tasks.store import load_problems

with stage(sharded=True) as params:
    name, settings, problems = entry_name(), params.iteration.collect, load_problems(layout.TRAIN)
    old, number = Home(Path(params.rounds[name].after)), params.round_number(name)
    arguments = params.solver_arguments(params.collecting_search, verifiers=old.verifiers)
    solver = Solver(old.policy, seed=params.seed + number, **arguments)
    outcomes = Outcomes(solver.task, params.reward_in(), problems)
    inputs = old.policy, old.verifiers, layout.EMBEDDERS, layout.REWARDS, layout.TRAIN, solver.seed
    with resumable(f"collect-{name}", *inputs, layout.PLUGINS, settings, params.reward) as scratch:
        found, sampled = collect(solver, problems, settings, scratch)
        rows = [row | {"round": number} for row in outcomes.labelled(found, scratch)]
        earlier = [{"round": 0} | row for row in load_table(old.labels) if row["split"] == "train"]
        validate([label_suite(earlier + rows, held_out_questions())])
        write_table(params.home(name).labels, earlier + rows)
    save_work(
        layout.ROUND_REPORTS / name / "collect.json", {"sampled": sampled, "paths": len(rows)}
    )
