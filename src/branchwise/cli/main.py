"""`branchwise`. Commands import what they need when they run, so that `--help` is instant."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

from branchwise.errors import InputError, plain_errors
from branchwise.runtime.process import tune_process
from branchwise.server.limits import Limits

app = typer.Typer(
    help="Make a language model reason better per token: search over its steps with a verifier.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

_LIMITS = Limits()
TaskOption = Annotated[str | None, Option(metavar="NAME", help="A built-in task, or module:Class.")]
GraderOption = Annotated[
    str | None,
    Option(metavar="NAME", help="number, math, text, choice, truth, json, code, or module:name."),
]
ColumnOption = Annotated[
    list[str] | None,
    Option(metavar="ROLE=NAME", help="The column of the question, answer, solution or id."),
]
OutputOption = Annotated[Path | None, Option(metavar="FILE", help="Write JSON Lines here.")]
InputOption = Annotated[Path | None, Option(metavar="FILE", help="A file of problems.")]
LimitOption = Annotated[
    int | None, Option(metavar="N", min=1, help="Take only the first N problems.")
]
SeedOption = Annotated[int | None, Option(metavar="N", help="The seed of the sampling.")]
PolicyOption = Annotated[str | None, Option(metavar="MODEL", help="A folder or a Hub id.")]
VerifierOption = Annotated[
    list[str] | None,
    Option(
        metavar="MODEL",
        help="A folder, FORMAT:MODEL, function:MODULE:NAME, `prompted`, `confidence`, "
        "`self-certainty`, `public-tests` or `none`; repeat for an ensemble.",
    ),
]
MethodOption = Annotated[
    str | None, Option(metavar="NAME", help="A search method, such as beam or mcts-alpha.")
]
SetOption = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="A setting, such as width=8.")
]
RoundOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="Use this round's models, or with 0 the first. By default, the best on validation.",
    ),
]
PortOption = Annotated[int, Option(metavar="N", min=1, max=65535, help="The port to listen on.")]
SearchOption = Annotated[
    str | None, Option(metavar="NAME", help="A search of this workspace, as its report names it.")
]
RecipeOption = Annotated[
    str | None,
    Option(
        metavar="NAME",
        help="adapt, probe, custom, code, default or smoke; a paper's or an experiment's recipe; "
        "or a .yaml file of your own.",
    ),
]
ModelOption = Annotated[
    str | None, Option("--model", metavar="MODEL", help="Your model: a folder or a Hub id.")
]
DataOption = Annotated[
    Path | None, Option(metavar="FILE", help="Your problems, with their answers.")
]
HoursOption = Annotated[
    float | None, Option(metavar="H", help="The time to spend on improving it; 1 by default.")
]
ContextOption = Annotated[
    Path | None, Option(metavar="FILE", help="Text for every prompt, such as a schema.")
]
TeacherOption = Annotated[
    str | None, Option(metavar="MODEL", help="A larger model for unsolved problems, or MODEL@URL.")
]
BundleOption = Annotated[
    str | None, Option(metavar="DIR", help="A bundle's folder or Hub id, in place of a workspace.")
]
TrustOption = Annotated[
    bool, Option("--trust", help="Let the bundle run its code and call its servers.")
]
AccuracyMarginOption = Annotated[
    float | None,
    Option(metavar="SHARE", help="The loss of accuracy that is allowed; 0.02 by default."),
]
TokenMarginOption = Annotated[
    float | None,
    Option(metavar="SHARE", help="The rise in tokens that is allowed; 0.1 by default."),
]


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print(f"branchwise {version('branchwise')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, Option("--version", callback=_print_version, is_eager=True, help="Print it and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def run(
    folder: Annotated[
        Path | None, Argument(metavar="[DIR]", help="By default, the workspace that you are in.")
    ] = None,
    recipe: RecipeOption = None,
    model: ModelOption = None,
    data: DataOption = None,
    column: ColumnOption = None,
    hours: HoursOption = None,
    grader: GraderOption = None,
    context: ContextOption = None,
    teacher: TeacherOption = None,
) -> None:
    """Run the pipeline, and print its conclusions. A new DIR is first made into a workspace."""
    from branchwise.cli.run import run_pipeline
    from branchwise.cli.workspaces import Wishes

    wishes = Wishes(recipe, model, data, column, hours, grader, context, teacher)
    raise typer.Exit(run_pipeline(folder, wishes))


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="DIR")],
    recipe: RecipeOption = None,
    model: ModelOption = None,
    data: DataOption = None,
    column: ColumnOption = None,
    hours: HoursOption = None,
    grader: GraderOption = None,
    context: ContextOption = None,
    teacher: TeacherOption = None,
) -> None:
    """Make a workspace, whose settings you can change before you run it."""
    from branchwise.cli.workspaces import Wishes, run_init

    run_init(folder, Wishes(recipe, model, data, column, hours, grader, context, teacher))


@app.command()
def upgrade(
    rerun: Annotated[
        bool, Option("--rerun", help="Let stages whose code has changed run again.")
    ] = False,
) -> None:
    """Bring a workspace of an earlier release up to date, and keep its results."""
    from branchwise.cli.workspaces import run_upgrade

    run_upgrade(rerun)


@app.command()
def stage(
    name: Annotated[str, Argument(metavar="MODULE:FUNCTION")],
    entry: Annotated[str, Argument(metavar="[ENTRY]")] = "",
) -> None:
    """Run a stage of your own. It is meant as a command in dvc.yaml."""
    from branchwise.stages.launch import launch

    launch(name, entry)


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
    search: SearchOption = None,
    round: RoundOption = None,
    column: ColumnOption = None,
    grader: GraderOption = None,
    trees: Annotated[Path | None, Option(metavar="FILE", help="Save the search trees.")] = None,
    bundle: BundleOption = None,
    trust: TrustOption = False,
) -> None:
    """Solve one question, or a file of them. In a workspace, its models are the default."""
    from branchwise.cli import options
    from branchwise.cli.solve import solve_file, solve_one
    from branchwise.cli.solvers import build_solver, bundled_solver

    if (question is None) == (input is None):
        raise InputError("give either a question or --input FILE")
    options.check_outputs(input, output, trees)
    options.check_bundle_alone(
        bundle, task=task, policy=policy, verifier=verifier, round=round, search=search
    )
    workspace = None if bundle else options.workspace_for(task, policy, verifier)
    settings = [*(settings or ()), *[f"task.grader={grader}"] * bool(grader)]
    if bundle:
        solver = bundled_solver(bundle, trust, method, seed, options.assignments("--set", settings))
    else:
        solver = build_solver(
            workspace, task, policy, verifier, method, seed, settings, round, search
        )
    if input is not None:
        solve_file(
            solver, input, options.columns_of(column, workspace, input), limit, output, trees
        )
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
    output: Annotated[
        Path | None, Option(metavar="FILE", help="Write the problems as the model is asked them.")
    ] = None,
) -> None:
    """Validate a problem file: print the count of problems, or what is wrong."""
    from branchwise.cli.data import run_check

    run_check(file, task, grader, column, output)


@app.command()
def score(
    file: Annotated[Path, Argument(metavar="FILE", help="Rows of `solve`, or other samples.")],
    verifier: VerifierOption = None,
    policy: PolicyOption = None,
    task: TaskOption = None,
    column: ColumnOption = None,
    settings: SetOption = None,
    output: OutputOption = None,
) -> None:
    """Add a verifier's `score` to solutions that were sampled anywhere."""
    from branchwise.cli.options import check_outputs, columns_of, workspace_for
    from branchwise.cli.score import policy_of, run_score
    from branchwise.cli.solvers import build_solver

    check_outputs(file, output)
    workspace = workspace_for(task, policy, verifier)
    policy = policy or (None if workspace else policy_of(verifier or []))
    solver = build_solver(workspace, task, policy, verifier, None, None, settings)
    run_score(solver.scoring, file, columns_of(column, workspace, file), output)


@app.command()
def curves(
    file: Annotated[Path, Argument(metavar="FILE", help="Rows of `solve`, or other samples.")],
    task: TaskOption = None,
    grader: GraderOption = None,
    column: ColumnOption = None,
    settings: Annotated[
        list[str] | None,
        Option("--set", metavar="KEY=VALUE", help="A setting, such as normalise=odds."),
    ] = None,
    output: OutputOption = None,
) -> None:
    """From one pool of samples: pass@n, majority, best-of-n and weighted vote for every n."""
    from branchwise.cli.curves import run_curves

    run_curves(file, task, grader, column, settings, output)


@app.command()
def export(
    model: Annotated[Path, Argument(metavar="MODEL", help="A policy, a bundle or a verifier.")],
    folder: Annotated[Path, Argument(metavar="DIR")],
    policy: PolicyOption = None,
) -> None:
    """Write a policy as one merged model, or a verifier as a token classifier."""
    from branchwise.cli.score import run_export

    run_export(model, folder, policy)


@app.command()
def bundle(folder: Annotated[Path, Argument(metavar="DIR")]) -> None:
    """Write all that `solve` uses in this workspace into one folder."""
    from branchwise.cli.bundles import run_bundle

    run_bundle(folder)


@app.command()
def promote(
    bundle: Annotated[
        str | None, Argument(metavar="[BUNDLE]", help="By default, this workspace as it is.")
    ] = None,
    back: Annotated[bool, Option("--back", help="Return to the bundle before.")] = False,
    force: Annotated[bool, Option("--force", help="Skip the gate.")] = False,
    accuracy_margin: AccuracyMarginOption = None,
    token_margin: TokenMarginOption = None,
    trust: TrustOption = False,
) -> None:
    """Make a bundle the one in bundles/ to serve, if it is clearly better. Else exit with 1."""
    from branchwise.cli.bundles import run_back, run_promote

    margins = {"accuracy_margin": accuracy_margin, "token_margin": token_margin}
    if back and bundle:
        raise InputError("give either a bundle or --back")
    if back:
        run_back()
    elif not run_promote(bundle, margins, force, trust):
        raise typer.Exit(1)


@app.command()
def learn(
    source: Annotated[Path, Argument(metavar="LOG", help="A server's log, or a file of verdicts.")],
    column: ColumnOption = None,
    take_answers: Annotated[
        bool,
        Option("--take-answers", help="Its answers are a stronger model's, and count as right."),
    ] = False,
    least: Annotated[int, Option(metavar="N", min=1, help="Add nothing if fewer are new.")] = 1,
) -> None:
    """Add verdicts and right answers from use to what this workspace trains on."""
    from branchwise.cli.learn import run_learn

    run_learn(source, column, take_answers, least)


@app.command()
def report(
    output: Annotated[Path | None, Option(metavar="FILE", help="Write the page here.")] = None,
) -> None:
    """Print this workspace's conclusions and results, and write its report as HTML."""
    from branchwise.cli.results import run_report

    run_report(output)


@app.command()
def view(
    source: Annotated[str | None, Argument(metavar="[TREES]", help="A file, or a run.")] = None,
    output: Annotated[Path, Option(metavar="FILE", help="The page to write.")] = Path("trees.html"),
    limit: Annotated[int, Option(metavar="N", min=1, help="The most trees to show.")] = 200,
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
    accuracy_margin: AccuracyMarginOption = None,
    token_margin: TokenMarginOption = None,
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
    budget: Annotated[
        int, Option(metavar="TOKENS", min=1, help="The tokens to sample for each problem.")
    ],
    trials: Annotated[int, Option(metavar="N", min=1, help="The settings to try.")] = 30,
    adopt: Annotated[bool, Option(help="Make the winner the recommended search.")] = True,
) -> None:
    """Find the best search for a budget on validation, and store it in params.yaml."""
    from branchwise.cli.tune import run_tune

    run_tune(budget, trials, adopt)


@app.command()
def serve(
    host: Annotated[str, Option(metavar="ADDRESS", help="The address to listen on.")] = "127.0.0.1",
    port: PortOption = 8000,
    name: Annotated[
        str, Option(metavar="TEXT", help="The model's name in requests.")
    ] = "branchwise",
    max_budget: Annotated[
        int, Option(metavar="TOKENS", min=1, help="The most tokens that a request may sample.")
    ] = _LIMITS.budget,
    max_queue: Annotated[
        int, Option(metavar="N", min=0, help="The most requests that may wait.")
    ] = _LIMITS.queue,
    max_bytes: Annotated[
        int, Option(metavar="N", min=1, help="The largest size of a request.")
    ] = _LIMITS.request_bytes,
    max_seconds: Annotated[
        float, Option(metavar="N", min=0.001, help="The longest time of a request.")
    ] = _LIMITS.seconds,
    max_rows: Annotated[
        int, Option(metavar="N", min=1, help="The most sequences of one request in a batch.")
    ] = _LIMITS.rows,
    max_stall: Annotated[
        float,
        Option(metavar="SECONDS", min=0, help="/health fails after so long without progress."),
    ] = _LIMITS.stall,
    seed: SeedOption = None,
    task: TaskOption = None,
    policy: PolicyOption = None,
    verifier: VerifierOption = None,
    method: MethodOption = None,
    settings: SetOption = None,
    search: SearchOption = None,
    round: RoundOption = None,
    bundle: BundleOption = None,
    trust: TrustOption = False,
    log: Annotated[
        Path | None, Option(metavar="DIR", help="Keep requests here, and take feedback on them.")
    ] = None,
) -> None:
    """Serve search through OpenAI's API. The key, if any, is BRANCHWISE_API_KEY."""
    from branchwise.cli import options
    from branchwise.cli.serve import Serving, run_serve
    from branchwise.cli.solvers import build_solver, bundled_solver, round_of

    options.check_bundle_alone(
        bundle, task=task, policy=policy, verifier=verifier, round=round, search=search
    )
    workspace = None if bundle else options.workspace_for(task, policy, verifier)

    def solver_for(bundle: str | None, method: str | None = method, other: str = "") -> Any:
        if bundle:
            changes = options.assignments("--set", settings)
            return bundled_solver(bundle, trust, method, seed, changes)
        if other and workspace:  # as the workspace has it, with the models of the server's own
            own = round_of(workspace, search, round, own_policy=policy is None)
            return build_solver(workspace, task, policy, None, None, seed, None, own, other)
        given = task, policy, verifier, method, seed, settings, round, search
        return build_solver(workspace, *given)

    searches = [*workspace.params.searches] if workspace else []
    limits = Limits(max_budget, max_queue, max_bytes, max_seconds, max_rows, max_stall)
    serving = Serving(solver_for, searches, name, limits, seed is not None, trust)
    run_serve(serving, bundle, log, host, port)


@app.command()
def doctor() -> None:
    """Try this machine's precisions, cache and trainers on a tiny model, against a reference."""
    from branchwise.cli.doctor import run_doctor

    if not run_doctor():
        raise typer.Exit(1)


@app.command()
def flows(
    port: PortOption = 4200,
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
    with plain_errors():
        app()
