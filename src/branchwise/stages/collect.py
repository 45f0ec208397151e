"""Search the training problems with the last round's models, and add what is found to its data."""

from branchwise.data import checks
from branchwise.data.collect import collect
from branchwise.data.outcomes import Outcomes
from branchwise.files import fingerprint
from branchwise.stages.runtime import StageRun, found_so_far, held_out_questions
from branchwise.tables import write_table
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.solving import stage_solver


def main(run: StageRun) -> None:
    params = run.params
    name, settings, problems = run.entry, params.iteration.collect, load_problems(layout.TRAIN)
    old, number = params.home_before(name), params.round_number(name)
    arguments = params.solver_arguments(params.collecting_search, verifiers=old.verifiers)
    solver = stage_solver(params, old.policy, arguments, params.seed + number)
    outcomes = Outcomes(solver.task, params.reward_in(), problems)
    with run.resumable() as scratch:
        earlier = found_so_far(params, old.root.name or None)
        found, sampled = collect(solver, problems, settings, scratch, earlier)
        rows = [row | {"round": number} for row in outcomes.labelled(found, scratch)]
        checks.validate([checks.label_suite(rows, held_out_questions(), added=True)])
        # With that hash, this table changes whenever an earlier one does, and DVC notices.
        before = fingerprint(old.labels, memo=layout.HASHES)
        write_table(params.home(name).labels, rows, continues=before)
    run.save_work(
        layout.ROUND_REPORTS / name / "collect.json", {"sampled": sampled, "paths": len(rows)}
    )
