"""A policy from the base model, the original solutions and those that were found."""

from collections.abc import Iterable
from pathlib import Path

from branchwise.pipeline.stage import stored_task
from branchwise.files import Row, atomic
from branchwise.labelling.collecting import best_solutions
from branchwise.pipeline import layout
from branchwise.pipeline.params import Params
from branchwise.pipeline.rounds import overridden
from branchwise.progress import notice
from branchwise.tasks.registry import load_task
from branchwise.tasks.store import load_problems
from branchwise.training.sft import fine_tune


def distil(params: Params, labelled: Iterable[Row], output: Path, scratch: Path) -> Row:
    """Returns the loss curve, and how much it learned from."""
    changes, task, seed = params.iteration.distil, stored_task()["task"], params.seed
    found = best_solutions(labelled, changes.keep, load_task(params.task).checkable, seed)
    solutions = sum(len(problem.solutions) for problem in found)
    notice(f"distilling {solutions} found solutions of {len(found)} problems")
    data = load_problems(layout.TRAIN), load_problems(layout.PRACTICE)
    settings = overridden(params.sft, changes)
    with atomic(output) as policy:
        curve = fine_tune(layout.BASE, *data, task, settings, seed, policy, None, scratch, found)
    return {"curve": curve, "found_solutions": solutions, "found_problems": len(found)}
