"""Read one of the user's problem files."""

from pathlib import Path

from branchwise.pipeline.stage import entry_name, stage
from branchwise.pipeline import layout
from branchwise.tasks.reading import read_problems
from branchwise.tasks.registry import load_task
from branchwise.tasks.splits import task_of_split
from branchwise.tasks.store import save_problems

with stage() as params:
    split = entry_name()
    task = task_of_split(split, load_task(params.task))
    problems = read_problems(Path(params.data.files[split]), task, params.data.columns)
    save_problems(layout.SOURCES / f"{split}.jsonl", problems)
