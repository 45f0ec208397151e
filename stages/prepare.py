"""Split the problems, and write all that training needs to know of the task."""

from branchwise.pipeline.stage import save_task, stage
from branchwise.files import atomic
from branchwise.pipeline import layout
from branchwise.tasks.registry import describe, load_task
from branchwise.tasks.splits import make_practice, make_splits
from branchwise.tasks.store import load_located, save_problems

with stage() as params:
    task = load_task(params.task)
    read = {name: load_located(layout.SOURCES / f"{name}.jsonl") for name in params.data.files}
    splits = make_splits(task, params.data, read, params.seed)
    with atomic(layout.PROBLEMS) as folder:
        for name, problems in splits.items():
            save_problems(folder / f"{name}.jsonl", problems[: params.data.limit.get(name)])
    if practice := make_practice(task, splits, params.data.practice, params.seed):
        save_problems(layout.PRACTICE, practice)
    else:
        layout.PRACTICE.write_text("\n")  # DVC warns of an empty file at every stage
    save_task(describe(params.task), task)
