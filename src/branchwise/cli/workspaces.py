"""`branchwise init`, `upgrade` and `fetch`."""

import re
import shlex
import sys
from pathlib import Path
from typing import Any, NamedTuple

from ruamel.yaml.scalarstring import LiteralScalarString

from branchwise.cli.options import columns_of, required_workspace
from branchwise.errors import InputError
from branchwise.models.revisions import is_hub_id
from branchwise.progress import notice
from branchwise.tasks.cells import Columns
from branchwise.tasks.download import BENCHMARK_FILES, fetch
from branchwise.tasks.grading.programs import TESTS, CodeGrader
from branchwise.tasks.reading import ANSWER_COLUMNS, OTHER_ANSWERS, known_columns, read_problems
from branchwise.tasks.records import column_key, read_table
from branchwise.tasks.registry import TaskSettings, load_task
from branchwise.tasks.sandbox.running import check_sandbox
from branchwise.workspace import create, layout
from branchwise.workspace.layout import TEMPLATE
from branchwise.workspace.params import Params
from branchwise.workspace.template import why_outdated


class Wishes(NamedTuple):
    """The options from which `init` and `run` make a workspace."""

    recipe: str | None = None
    model: str | None = None
    data: Path | None = None
    column: list[str] | None = None
    hours: float | None = None
    grader: str | None = None
    context: Path | None = None
    teacher: str | None = None


def planned(wishes: Wishes) -> tuple[str | None, dict[str, Any]]:
    """The recipe, and the changes to it."""
    recipe, model, data, column, hours, grader, _, teacher = wishes
    columns = columns_of(column, None, None)
    if (model or data) and recipe in (None, "custom"):
        first = _first_row(data, columns) if data and not grader else {}
        is_code = grader == "code" or _holds_tests(first, columns)
        answers = [column_key(columns.answer)] if columns.answer else ANSWER_COLUMNS
        if any(isinstance(first.get(name), dict) for name in answers):
            grader = "json"
        recipe = create.CODE_RECIPE if is_code else create.OWN_RECIPE
    changes = changes_of(wishes._replace(grader=grader))
    settings = create.recipe_params(recipe or create.DEFAULT_RECIPE)
    if (hours is not None or teacher) and not settings.get("rungs"):
        raise InputError(
            f"--hours and --teacher need a recipe with rungs, such as {create.OWN_RECIPE}"
        )
    if data:
        _check_problems(data, settings, columns, grader)
    return recipe, changes


def changes_of(wishes: Wishes) -> dict[str, Any]:
    _, model, _, column, hours, grader, context, teacher = wishes
    changes: dict[str, Any] = {}
    if model:
        changes["base"] = {"model": _model_name("--model", model)}
    if column:
        changes["data.columns"] = columns_of(column, None, None).model_dump(exclude_none=True)
    if grader:
        changes["task.grader"] = grader
    if context:
        changes["task.system"] = _context(context)
    if hours is not None:
        changes["hours"] = hours
    if teacher:
        changes["adapting.teacher"] = _teacher(teacher)
    return changes


def run_init(folder: Path, wishes: Wishes) -> None:
    if not create.init(folder, *planned(wishes), wishes.data):
        print(f"{folder} is a workspace already.")
        if reason := why_outdated(folder):
            notice(f"warning: {reason}")
        return
    files = Params.load(folder / layout.PARAMS).data.files.values()
    steps = [f"cd {shlex.quote(str(folder))}"]
    if any(_benchmark(path) for path in files):
        steps.append("branchwise fetch")
    absent = [path for path in files if not (_benchmark(path) or (folder / path).exists())]
    steps += [f"# put your problems in {path}" for path in absent]
    print("\n  ".join(["Made the workspace. Next:", *steps, "branchwise run"]))


def _model_name(option: str, model: str) -> str:
    """Stages run in the workspace, so a folder is named in full."""
    if Path(model).is_dir():
        return str(Path(model).resolve())
    if not is_hub_id(model):
        raise InputError(f"{option} {model}: no such folder, and it is no Hub id")
    return model


def _teacher(teacher: str) -> dict[str, Any]:
    """A served one is named MODEL@URL."""
    if served := re.fullmatch(r"(.+?)@(https?://.+)", teacher):
        return {"policy": served[1], "backend": "chat", "urls": [served[2]]}
    return {"policy": _model_name("--teacher", teacher), "dtype": "auto", "batch": 32}


def _context(file: Path) -> str:
    try:
        text = file.read_text("utf-8-sig").strip()
    except (OSError, UnicodeDecodeError) as error:
        cause = getattr(error, "strerror", "it is not text in UTF-8")
        raise InputError(f"--context {file}: {cause}") from None
    if not text:
        raise InputError(f"--context {file} is empty")
    return LiteralScalarString(text) if text.replace("\n", "").isprintable() else text


def _first_row(data: Path, columns: Columns) -> dict[str, Any]:
    rows = read_table(data, known_columns(load_task("custom"), columns), CodeGrader.longest_row)
    return next(({column_key(k): v for k, v in row.cells.items()} for row in rows), {})


def _holds_tests(row: dict[str, Any], columns: Columns) -> bool:
    """And no answer."""
    names = {*row}
    answers = {*ANSWER_COLUMNS, *OTHER_ANSWERS[0], *OTHER_ANSWERS[1]}
    return bool(names & {*TESTS}) and not (columns.answer or names & answers)


def _check_problems(data: Path, recipe: Any, columns: Columns, grader: str | None) -> None:
    """Now, while the user is still at hand. Any answer is readable as text."""
    grader = grader or ("code" if recipe["task"].get("grader") == "code" else "text")
    task = load_task(TaskSettings.parse({**recipe["task"], "grader": grader}))
    if grader == "code":
        check_sandbox()
    for place, problem in read_problems(data, task, columns):
        if task.needs_gold and problem.gold is None and not recipe["data"].get("clean"):
            raise InputError(
                f"{place}: no answer; if its column is unusual, add --column answer=NAME"
            )


def run_upgrade(rerun: bool) -> None:
    from branchwise.migrations.upgrade import upgrade

    if (root := create.find_workspace()) is None:
        raise InputError("this is not a workspace; make one with `branchwise init DIR`")
    if root.resolve() == TEMPLATE:
        raise InputError("this is a checkout of branchwise, which git keeps up to date")
    sys.path.append(str(root.resolve()))  # for its plugins
    notes, kept, stale = upgrade(root, keep_results=not rerun)
    print(*notes, f"The workspace is up to date. It keeps {len(kept)} finished stages.", sep="\n")
    print(f"`dvc repro` would run: {', '.join(stale) or 'nothing'}.")
    print("Commit the changes, and `dvc push` if you have a remote.")


def run_fetch(source: Path | None) -> None:
    root, params = required_workspace()
    names = [name for path in params.data.files.values() if (name := _benchmark(path))]
    for name in names:
        notice(f"{layout.RAW / name}: {fetch(name, root / layout.RAW / name, source)}")
    if not names:
        notice("data.files names no benchmark file under data/raw, so there is nothing to fetch")


def _benchmark(path: str) -> str | None:
    name = Path(path).as_posix().removeprefix(f"{layout.RAW.as_posix()}/")
    return name if name in BENCHMARK_FILES and Path(path).is_relative_to(layout.RAW) else None
