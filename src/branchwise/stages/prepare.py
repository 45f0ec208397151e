"""Split the problems, and write all that training needs to know of the task."""

from branchwise.files import atomic, write_json
from branchwise.stages.runtime import TASK_VERSION, StageRun
from branchwise.tasks.registry import describe, load_task
from branchwise.tasks.splits import make_practice, make_splits
from branchwise.tasks.store import load_located, save_problems
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    task = load_task(params.task)
    read = {name: load_located(layout.SOURCES / f"{name}.jsonl") for name in params.data.files}
    splits = make_splits(task, params.data, read, params.split_seed)
    with atomic(layout.PROBLEMS) as folder:
        for name, problems in splits.items():
            save_problems(folder / f"{name}.jsonl", problems[: params.data.limit.get(name)])
    if practice := make_practice(task, splits, params.data.practice, params.split_seed):
        save_problems(layout.PRACTICE, practice)
    else:
        layout.PRACTICE.write_text("\n")  # DVC warns of an empty file at every stage
    stored = {"format_version": TASK_VERSION, "task": describe(params.task)}
    stored |= {"word_pattern": task.word_pattern, "checkable": task.checkable}
    if task.needs_gold != task.checkable:
        stored["needs_gold"] = task.needs_gold
    write_json(layout.TASK, stored)
