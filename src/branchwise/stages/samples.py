"""Read the file of `rollouts.file`, so that the rollouts need no raw data. Most name none."""

from branchwise.data.imported import samples_by_question, save_samples
from branchwise.stages.runtime import StageRun
from branchwise.tasks.registry import load_task
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    samples = {}
    if file := params.rollouts.file:
        train, validation = load_problems(layout.TRAIN), load_problems(layout.VALIDATION)
        path = layout.RAW / file.removeprefix(f"{layout.RAW}/")
        task, columns = load_task(params.task), params.data.columns
        samples = samples_by_question(path, task, columns, train, validation)
    save_samples(layout.SAMPLES, samples)
