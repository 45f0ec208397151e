"""`branchwise grade` and `branchwise check`."""

from pathlib import Path

from branchwise.cli import options
from branchwise.errors import InputError
from branchwise.progress import notice, progress
from branchwise.tasks.cells import Columns
from branchwise.tasks.reading import read_problems, read_solutions
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.task import Task

ROWS_A_BATCH = 64


def run_grade(
    file: Path, task: str | None, grader: str | None, column: list[str] | None, output: Path | None
) -> None:
    options.check_outputs(file, output)
    loaded, columns = _task_and_columns(file, task, grader, column)
    attempts = list(read_solutions(file, loaded, columns))  # a bad row fails before any output
    rows = []
    with progress("grading", len(attempts)) as advance:
        for start in range(0, len(attempts), ROWS_A_BATCH):
            batch, problems, solutions = zip(*attempts[start : start + ROWS_A_BATCH], strict=True)
            for cells, verdict in zip(batch, loaded.grade(problems, solutions), strict=True):
                partly = {"reward": verdict.part_marks} if verdict.part_marks else {}
                rows.append(cells | {"answer": verdict.answer, "correct": verdict.correct} | partly)
            advance(len(batch))
    options.emit(rows, output)
    notice(f"{sum(bool(row['correct']) for row in rows)} of {len(rows)} correct")


def run_check(
    file: Path, task: str | None, grader: str | None, column: list[str] | None, output: Path | None
) -> None:
    from branchwise.data.checks import problem_suite, validate

    options.check_outputs(file, output)
    loaded, columns = _task_and_columns(file, task, grader, column)
    problems = list(read_problems(file, loaded, columns))
    validate([problem_suite({"file": problems}, loaded.needs_gold)])
    if output:
        rows = ({"id": p.id, "question": p.question, "gold": p.gold} for _, p in problems)
        options.emit(rows, output)
    print(f"{len(problems)} problem{'s' * (len(problems) != 1)}")


def _task_and_columns(
    file: Path, task: str | None, grader: str | None, column: list[str] | None
) -> tuple[Task, Columns]:
    workspace = options.workspace_for(task)
    settings = options.task_settings(workspace, task) | ({"grader": grader} if grader else {})
    if not settings:
        raise InputError("say how to read the answers, with --task or --grader")
    return load_task(TaskSettings.parse(settings)), options.columns_of(column, workspace, file)
