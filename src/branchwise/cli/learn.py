"""`branchwise learn`."""

from pathlib import Path

from branchwise.cli.options import columns_of, required_workspace
from branchwise.errors import InputError
from branchwise.server import log
from branchwise.tasks.feedback import load_feedback, read_feedback, save_feedback
from branchwise.tasks.registry import load_task
from branchwise.workspace import layout


def run_learn(source: Path, column: list[str] | None, takes_answers: bool, least: int) -> None:
    root, params = required_workspace()
    if not source.exists():
        raise InputError(f"{source}: no such file or folder")
    task, columns = load_task(params.task), columns_of(column, None, None)
    files = log.files_in(source, takes_answers) if source.is_dir() else [source]
    known = {one.subject: one for one in load_feedback(root / layout.FEEDBACK)}
    given = {
        one.subject: one
        for file in files
        for one in read_feedback(file, task, columns, takes_answers)
    }
    if not (given or source.is_dir()):
        raise InputError(
            f"{source}: no row has a verdict under `correct`, or a right answer under `gold`; if "
            "its answers are a stronger model's, add --take-answers"
        )
    new = {subject: one for subject, one in given.items() if known.get(subject) != one}
    if len(new) < least:
        print(f"Added nothing: {len(new)} of the {len(given)} rows of feedback are new.")
        return
    kept = [one for subject, one in known.items() if subject not in new]
    save_feedback(root / layout.FEEDBACK, [*kept, *new.values()])
    print(f"Added {len(new)} rows of feedback to {layout.FEEDBACK}. `dvc repro` learns from them.")
