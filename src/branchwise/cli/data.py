"""`branchwise grade` and `branchwise check`."""

from pathlib import Path

from branchwise.cli import options
from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.progress import notice
from branchwise.tasks.cells import Columns
from branchwise.tasks.grading.programs import CodeGrader
from branchwise.tasks.reading import read_gradable, refuse_faults
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.samples import Attempts, graded, read_attempts, ungraded_among
from branchwise.tasks.sandbox.running import is_installed
from branchwise.tasks.task import Task, Verdict


def run_grade(
    file: Path, task: str | None, grader: str | None, column: list[str] | None, output: Path | None
) -> None:
    options.check_outputs(file, output)
    loaded, columns = _task_and_columns(file, task, grader, column)
    attempts = [*read_attempts(file, loaded, columns, trusts_verdicts=False)]
    verdicts = graded(attempts, loaded)
    options.emit(map(_with_verdicts, attempts, verdicts), output)
    ungraded = ungraded_among(verdicts, loaded)
    ungraded.settle()
    right = sum(bool(verdict.correct) for own in verdicts for verdict in own)
    notice(f"{right} of {ungraded.total - len(ungraded)} correct")


def _with_verdicts(row: Attempts, verdicts: list[Verdict]) -> Row:
    """A row with a list of solutions gets a list in each field."""
    fields: Row = {
        "answer": [one.answer for one in verdicts],
        "correct": [one.correct for one in verdicts],
        "reward": [one.reward if row.listed else one.part_marks for one in verdicts],
        "ungraded": [one.ungraded for one in verdicts],
    }
    if not any(one.part_marks for one in verdicts):
        del fields["reward"]
    if not any(fields["ungraded"]):
        del fields["ungraded"]
    cells = {name: value for name, value in (row.cells or {}).items() if name != "ungraded"}
    return cells | {name: own if row.listed else own[0] for name, own in fields.items()}


def run_check(
    file: Path, task: str | None, grader: str | None, column: list[str] | None, output: Path | None
) -> None:
    from branchwise.data.checks import problem_suite, validate

    options.check_outputs(file, output)
    loaded, columns = _task_and_columns(file, task, grader, column)
    problems = read_gradable(file, loaded, columns)
    if isinstance(loaded.grader, CodeGrader) and not is_installed():
        notice("the tests were not tried on their own solutions, as that needs bubblewrap")
    else:
        refuse_faults(problems, loaded.grader.faults([problem for _, problem in problems]))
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
