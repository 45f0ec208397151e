"""`branchwise`. Commands import what they need when they run, so that `--help` is instant."""

import os
import sys
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from branchwise.errors import InputError
from branchwise.process import tune_process

app = typer.Typer(
    help="Make a language model reason better per token: search over its steps with a verifier.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

TaskOption = Annotated[str | None, Option(metavar="NAME", help="A built-in task, or module:Class.")]
GraderOption = Annotated[
    str | None,
    Option(metavar="NAME", help="number, math, text, choice, truth or module:Class."),
]
ColumnOption = Annotated[
    list[str] | None,
    Option(metavar="ROLE=NAME", help="The column of the question, answer, solution or id."),
]
OutputOption = Annotated[Path | None, Option(metavar="FILE", help="Write JSON Lines here.")]


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="DIR")],
    recipe: Annotated[
        str | None, Option(metavar="NAME", help="A shipped recipe, or a .yaml file of your own.")
    ] = None,
) -> None:
    """Make a workspace in which `dvc repro` runs."""
    from branchwise.cli.workspaces import run_init

    run_init(folder, recipe)


@app.command()
def fetch(
    source: Annotated[
        Path | None, Option("--from", metavar="DIR", help="Copy from here instead of downloading.")
    ] = None,
) -> None:
    """Fill data/raw with the benchmark files that this workspace names."""
    from branchwise.cli.workspaces import run_fetch

    run_fetch(source)


@app.command()
def solve(
    question: Annotated[str | None, Argument(metavar="[QUESTION]")] = None,
    input: Annotated[Path | None, Option(metavar="FILE", help="A file of problems.")] = None,
    output: OutputOption = None,
    limit: Annotated[int | None, Option(metavar="N", min=1, help="Only the first N.")] = None,
    seed: Annotated[int | None, Option(metavar="N")] = None,
    task: TaskOption = None,
    policy: Annotated[str | None, Option(metavar="MODEL", help="A folder or a Hub id.")] = None,
    verifier: Annotated[
        list[str] | None,
        Option(metavar="MODEL", help="A folder, `prompted` or `none`; repeat for an ensemble."),
    ] = None,
    method: Annotated[
        str | None, Option(metavar="NAME", help="Such as beam or mcts-alpha.")
    ] = None,
    settings: Annotated[
        list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as width=8.")
    ] = None,
    column: ColumnOption = None,
    trees: Annotated[Path | None, Option(metavar="FILE", help="Save the search trees.")] = None,
) -> None:
    """Solve one question, or a file of them. In a workspace, its models are the default."""
    from branchwise.cli.options import check_outputs, columns_of, workspace_for
    from branchwise.cli.solve import build_solver, solve_file, solve_one

    if (question is None) == (input is None):
        raise InputError("give either a question or --input FILE")
    check_outputs(input, output, trees)
    workspace = workspace_for(task)
    solver = build_solver(workspace, task, policy, verifier, method, seed, settings)
    if input is not None:
        solve_file(solver, input, columns_of(column, workspace, input), limit, output, trees)
    elif question is not None:
        solve_one(solver, question, output, trees)


@app.command()
def grade(
    file: Annotated[Path, Argument(metavar="FILE")],
    task: TaskOption = None,
    grader: GraderOption = None,
    column: ColumnOption = None,
    output: OutputOption = None,
) -> None:
    """Add `answer` and `correct` to rows with a question, a gold and a solution."""
    from branchwise.cli.data import run_grade

    run_grade(file, task, grader, column, output)


@app.command()
def check(
    file: Annotated[Path, Argument(metavar="FILE")],
    task: TaskOption = None,
    grader: GraderOption = None,
    column: ColumnOption = None,
) -> None:
    """Validate a problem file: print the count of problems, or what is wrong."""
    from branchwise.cli.data import run_check

    run_check(file, task, grader, column)


@app.command()
def report() -> None:
    """Print this workspace's table of results."""
    from branchwise.cli.workspaces import run_report

    run_report()


def main() -> None:
    tune_process()
    try:
        app()
    except (InputError, OSError) as error:
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has had enough
            os._exit(1)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
