"""Split the problems, and store what training needs to know of the task."""

from pathlib import Path

from branchwise.files import atomic, write_json, write_jsonl, write_text
from branchwise.stages.runtime import TASK_VERSION, StageRun
from branchwise.tasks.feedback import lessons_of, load_feedback
from branchwise.tasks.ledger import Ledger
from branchwise.tasks.registry import describe, load_task
from branchwise.tasks.splits import make_practice, make_splits
from branchwise.tasks.store import load_located, save_problems
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    task, ledger = load_task(params.task), Ledger.load(layout.LEDGER, params.drawing)
    read = {name: load_located(layout.SOURCES / f"{name}.jsonl") for name in params.data.files}
    splits = make_splits(task, params.data, read, params.split_seed, ledger)
    feedback = load_feedback(layout.FEEDBACK)
    from_use, verdicts = lessons_of(feedback, task, splits, ledger, params.data.group)
    with atomic(layout.PROBLEMS) as folder:
        for name, problems in splits.items():
            more = from_use.get(name, [])
            save_problems(folder / f"{name}.jsonl", problems[: params.data.limit.get(name)] + more)
    ledger.save(layout.LEDGER, params.drawing)
    write_jsonl(layout.VERDICTS, ({"format_version": 1} | row for row in verdicts))
    save_problems(
        layout.PRACTICE, make_practice(task, splits, params.data.practice, params.split_seed)
    )
    for path in (layout.VERDICTS, layout.PRACTICE):
        _not_empty(path)
    stored = {"format_version": TASK_VERSION, "task": describe(params.task)}
    stored |= {"word_pattern": task.word_pattern, "checkable": task.checkable}
    if task.needs_gold != task.checkable:
        stored["needs_gold"] = task.needs_gold
    write_json(layout.TASK, stored)


def _not_empty(path: Path) -> None:
    """DVC warns of an empty file at every stage."""
    if not path.stat().st_size:
        write_text(path, "\n")
