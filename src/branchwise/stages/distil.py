"""Train a round's policy on the original solutions, and on those that all rounds so far found."""

from collections.abc import Iterable
from pathlib import Path

from branchwise.data.collect import best_solutions
from branchwise.files import Row, atomic
from branchwise.progress import notice
from branchwise.stages.runtime import StageRun, found_so_far, task_of
from branchwise.tasks.registry import load_task
from branchwise.tasks.store import load_problems
from branchwise.training.sft import fine_tune
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.rounds import DistilSettings, overridden
from branchwise.workspace.rungs import last_kept, policy_of, records


def distil(
    params: Params, changes: DistilSettings, labelled: Iterable[Row], output: Path, scratch: Path
) -> Row:
    """Returns the loss curve, and how much it learned from."""
    if changes.start == "policy":
        start, originals = layout.POLICY, []
    else:
        start, originals = policy_of(last_kept(records(params.rungs))), load_problems(layout.TRAIN)
    task, seed = task_of(start), params.seed
    checkable = load_task(params.task).checkable
    found = best_solutions(labelled, changes.keep, checkable, seed, changes.favour_hard)
    solutions = sum(len(problem.solutions) for problem in found)
    notice(f"distilling {solutions} found solutions of {len(found)} problems")
    data = originals, load_problems(layout.PRACTICE)
    settings = overridden(params.sft, changes)
    with atomic(output) as policy:
        curve = fine_tune(start, *data, task, settings, seed, policy, None, scratch, found)
    return {"curve": curve, "found_solutions": solutions, "found_problems": len(found)}


def main(run: StageRun) -> None:
    params = run.params
    name = run.entry
    home = params.home(name)
    with run.resumable() as scratch:
        found = found_so_far(params, name)
        figures = distil(params, params.iteration.distil, found, home.policy, scratch)
    run.save_work(layout.ROUND_REPORTS / name / "distil.json", figures)
