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
InputOption = Annotated[Path | None, Option(metavar="FILE", help="A file of problems.")]
LimitOption = Annotated[int | None, Option(metavar="N", min=1, help="Only the first N.")]
SeedOption = Annotated[int | None, Option(metavar="N")]
PolicyOption = Annotated[str | None, Option(metavar="MODEL", help="A folder or a Hub id.")]
VerifierOption = Annotated[
    list[str] | None,
    Option(
        metavar="MODEL",
        help="A folder, FORMAT:MODEL, `prompted` or `none`; repeat for an ensemble.",
    ),
]
MethodOption = Annotated[str | None, Option(metavar="NAME", help="Such as beam or mcts-alpha.")]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Such as width=8.")
]
RoundOption = Annotated[
    str | None,
    Option(metavar="NAME", help="Whose models, or 0; by default the best round on validation."),
]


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
    input: InputOption = None,
    output: OutputOption = None,
    limit: LimitOption = None,
    seed: SeedOption = None,
    task: TaskOption = None,
    policy: PolicyOption = None,
    verifier: VerifierOption = None,
    method: MethodOption = None,
    settings: SetOption = None,
    round: RoundOption = None,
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
    solver = build_solver(workspace, task, policy, verifier, method, seed, settings, round)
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
def report(
    output: Annotated[Path | None, Option(metavar="FILE", help="Write the page here.")] = None,
) -> None:
    """Print this workspace's results, and write its report as one HTML page."""
    from branchwise.cli.results import run_report

    run_report(output)


@app.command()
def view(
    source: Annotated[str | None, Argument(metavar="[TREES]", help="A file, or a run.")] = None,
    output: Annotated[Path, Option(metavar="FILE")] = Path("trees.html"),
    limit: Annotated[int, Option(metavar="N", min=1, help="Most trees.")] = 200,
    wrong: Annotated[bool, Option("--wrong", help="Only problems that went wrong.")] = False,
) -> None:
    """Make an offline page of saved search trees."""
    from branchwise.cli.results import run_view

    run_view(source, output, limit, wrong)


@app.command()
def compare(
    old: Annotated[str | None, Argument(metavar="[OLD]", help="Results, or a model.")] = None,
    new: Annotated[str | None, Argument(metavar="[NEW]")] = None,
    since: Annotated[
        str | None, Option(metavar="REVISION", help="All checkpoints changed since then.")
    ] = None,
    accuracy_margin: Annotated[
        float | None, Option(metavar="SHARE", help="The loss allowed; 0.02 by default.")
    ] = None,
    token_margin: Annotated[
        float | None, Option(metavar="SHARE", help="The rise allowed; 0.1 by default.")
    ] = None,
    input: InputOption = None,
    limit: LimitOption = None,
    task: TaskOption = None,
    method: MethodOption = None,
    settings: SetOption = None,
) -> None:
    """Compare two checkpoints or result files. The exit status is 1 on a regression."""
    from branchwise.cli.compare import run_compare

    gate = {"accuracy_margin": accuracy_margin, "token_margin": token_margin, "limit": limit}
    if not run_compare(old, new, since, input, gate, task, method, settings):
        raise typer.Exit(1)


@app.command()
def tune(
    budget: Annotated[int, Option(metavar="TOKENS", min=1, help="Sampled tokens a problem.")],
    trials: Annotated[int, Option(metavar="N", min=1)] = 30,
    adopt: Annotated[bool, Option(help="Make the winner the recommended search.")] = True,
) -> None:
    """Find the best search for a budget on validation, and store it in params.yaml."""
    from branchwise.cli.tune import run_tune

    run_tune(budget, trials, adopt)


@app.command()
def serve(
    host: Annotated[str, Option(metavar="ADDRESS")] = "127.0.0.1",
    port: Annotated[int, Option(metavar="N", min=1, max=65535)] = 8000,
    name: Annotated[
        str, Option(metavar="TEXT", help="The model's name in requests.")
    ] = "branchwise",
    max_budget: Annotated[int, Option(metavar="TOKENS", min=1)] = 20_000,
    max_queue: Annotated[int, Option(metavar="N", min=0, help="Beyond the batch.")] = 256,
    max_bytes: Annotated[int, Option(metavar="N", min=1, help="Of a request.")] = 1 << 18,
    seed: SeedOption = None,
    task: TaskOption = None,
    policy: PolicyOption = None,
    verifier: VerifierOption = None,
    method: MethodOption = None,
    settings: SetOption = None,
    round: RoundOption = None,
) -> None:
    """Serve search through OpenAI's API. The key, if any, is BRANCHWISE_API_KEY."""
    from branchwise.cli.options import workspace_for
    from branchwise.cli.serve import Limits, run_serve
    from branchwise.cli.solve import build_solver

    workspace = workspace_for(task)
    run_serve(
        lambda own: build_solver(
            workspace, task, policy, verifier, own or method, seed, settings, round
        ),
        host,
        port,
        name,
        Limits(max_budget, max_queue, max_bytes),
    )


@app.command()
def flows(
    port: Annotated[int, Option(metavar="N", min=1, max=65535)] = 4200,
    worker: Annotated[
        str | None, Option(metavar="POOLS", help="Only take stages: cpu, gpu or cpu,gpu.")
    ] = None,
) -> None:
    """Deploy this workspace's Prefect flows, and run a worker for them."""
    from branchwise.cli.flows import run_flows

    run_flows(port, worker)


def main() -> None:
    tune_process()
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    try:
        app()
    except (InputError, OSError) as error:
        if isinstance(error, BrokenPipeError):  # the reader, such as `head`, has had enough
            os._exit(1)
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
