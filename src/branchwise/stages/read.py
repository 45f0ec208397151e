"""Read one of the user's problem files."""

from pathlib import Path

from branchwise.stages.runtime import StageRun
from branchwise.tasks.reading import read_problems
from branchwise.tasks.registry import load_task
from branchwise.tasks.splits import task_of_split
from branchwise.tasks.store import save_problems
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    split = run.entry
    task = task_of_split(split, load_task(params.task))
    problems = read_problems(Path(params.data.files[split]), task, params.data.columns)
    save_problems(layout.SOURCES / f"{split}.jsonl", problems)
