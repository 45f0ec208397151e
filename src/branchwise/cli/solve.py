"""`branchwise solve`."""

from collections import Counter
from pathlib import Path
from typing import Any

from branchwise.cli import options
from branchwise.errors import InputError, printable
from branchwise.files import write_jsonl
from branchwise.journal import journal_beside
from branchwise.models.cards import PolicyCard
from branchwise.progress import notice
from branchwise.search.declaration import METHODS, declared
from branchwise.search.usage import ignoring
from branchwise.settings import unknown
from branchwise.solver.given import FORMAT_KEYS
from branchwise.solver.resuming import solve_resumably
from branchwise.solver.settings import SolverSettings
from branchwise.solver.solver import Solver
from branchwise.tasks.cells import Columns
from branchwise.tasks.prompts import POSING_KEYS
from branchwise.tasks.reading import read_gradable
from branchwise.workspace import layout
from branchwise.workspace.rounds import Home
from branchwise.workspace.run_plan import best_round, round_calibration
from branchwise.workspace.solving import keeping_draws

_WHY = {
    "no_answer": "no finished solution states one",
    "unfinished": "no path finished within depth and max_tokens",
    "budget": "the budget ran out before any path finished; raise it, or lower the widths",
    "too_long": "the question does not fit the model's context",
    "unknown_tokens": "the question has words that the model's tokenizer lacks",
}


def build_solver(
    workspace: options.Workspace | None,
    task: str | None,
    policy: str | None,
    verifiers: list[str] | None,
    method: str | None,
    seed: int | None,
    assigned: list[str] | None,
    round: str | None = None,
    search: str | None = None,
    keep_draws: bool = False,
) -> Solver:
    """`search` is the workspace's entry to start from, in place of the recommended one."""
    given = options.assignments("--set", assigned)
    typed = [*given]
    task_settings = options.task_settings(workspace, task)
    asked = _take_posing(given)
    if method:
        given["method"] = method
    if verifiers:
        given["verifier"] = [name for name in verifiers if name != "none"]
    usual = workspace and workspace.params.run(search or workspace.params.recommended).method
    SolverSettings.parse(({"method": usual} if usual else {}) | given, where="--set")

    if workspace:
        if search:
            defaults = workspace.params.search_settings(search)
        else:
            defaults = _defaults(workspace, given, own_policy=policy is None)
        home = _best_home(workspace, round) if policy is None or round else Home()
        if "calibration" in defaults and home != Home():  # a round has its own
            defaults["calibration"] = round_calibration(
                workspace.params, home.root.name, workspace.root
            )
        defaults = keeping_draws(defaults, workspace.root) if keep_draws else defaults
        given = workspace.params.solver_arguments(defaults | given, workspace.root, home.verifiers)
        seed = workspace.params.seed if seed is None else seed
        policy = policy or _workspace_policy(workspace, defaults.get("policy"), home)
        if workspace.params.rungs and (card := PolicyCard.find(policy)):  # it learned its own
            task_settings |= {key: card.task[key] for key in card.task.keys() & POSING_KEYS}
    if policy is None:
        raise InputError("name a model with --policy, or run this in a workspace for the task")
    solver = Solver(policy, task=task_settings | asked, seed=seed or 0, **given)
    if warning := ignoring(solver.settings, typed):
        notice(f"warning: {warning}")
    return solver


def bundled_solver(
    bundle: str, trust: bool, method: str | None, seed: int | None, changes: dict[str, Any]
) -> Solver:
    given = dict(changes)
    typed, asked = [*given], _take_posing(given)
    given |= {key: one for key, one in {"method": method, "seed": seed}.items() if one is not None}
    solver = Solver.from_bundle(bundle, trust=trust, task=asked, **given)
    if warning := ignoring(solver.settings, typed):
        notice(f"warning: {warning}")
    return solver


def _take_posing(given: dict[str, Any]) -> dict[str, Any]:
    """Takes those that are the task's out of the settings."""
    posing = [key for key in given if key.startswith("task.") or key in FORMAT_KEYS]
    return {key.removeprefix("task."): given.pop(key) for key in posing}


def _workspace_policy(workspace: options.Workspace, named: str | None, home: Home) -> str:
    """`named` is a search's own policy."""
    if named and not layout.is_output(named):
        return str(folder) if (folder := workspace.root / named).is_dir() else named
    if not (folder := workspace.root / (named or home.policy)).is_dir():
        raise InputError(f"{folder} is not there yet: run `dvc repro`, or name a --policy")
    return str(folder)


def _best_home(workspace: options.Workspace, round: str | None) -> Home:
    """The models of the round asked for, or else of the best one on validation."""
    params = workspace.params
    if round not in (None, "0", *params.rounds):
        raise InputError(unknown("round", str(round), ["0", *params.rounds]))
    return params.home(None if round == "0" else round or best_round(params, workspace.root))


def _defaults(
    workspace: options.Workspace, given: dict[str, Any], own_policy: bool
) -> dict[str, Any]:
    """The recommended search; for another method, only its models and the shared settings."""
    params = workspace.params
    run = params.run(params.recommended)
    defaults = params.search_settings(params.recommended)
    if given.get("method", run.method) != run.method:
        models = run.model_dump(include={"verifier", "embedder"})
        defaults = params.search | models
    trained = all((workspace.root / layout.VERIFIERS / n).is_dir() for n in run.trained_verifiers)
    unguided = given.get("method") in METHODS and not declared(given["method"]).needs_verifier
    if not own_policy or "verifier" in given:  # it was fitted to the workspace's own models
        defaults.pop("calibration", None)
    unwanted = not own_policy and (unguided or not trained)
    if unwanted or given.get("verifier") == []:
        needs_one = ("method", "verifier", "outcome_verifier", "aggregate", "select")
        defaults = {key: value for key, value in defaults.items() if key not in needs_one}
    return defaults


def solve_one(solver: Solver, question: str, output: Path | None, trees: Path | None) -> None:
    result = solver.solve(question, keep_tree=trees is not None)
    if trees and result.tree:
        write_jsonl(trees, [result.tree])
    if output:
        write_jsonl(output, [result.row()])
    if result.status != "ok":
        print(f"No answer: {_WHY[result.status]}.")
        return
    told = "" if result.answer == result.solution else f"\n\nAnswer: {result.answer}"
    print(printable(f"{result.solution}{told}"))
    score = "" if result.score is None else f"score {result.score:.3f}, "
    score += "" if result.confidence is None else f"confidence {result.confidence:.2f}, "
    notice(f"{solver.settings.method}: {score}{result.tokens.sampled} tokens sampled")


def solve_file(
    solver: Solver,
    source: Path,
    columns: Columns,
    limit: int | None,
    output: Path | None,
    trees: Path | None,
) -> None:
    problems = [problem for _, problem in read_gradable(source, solver.task, columns)[:limit]]
    with journal_beside(output) as partial:
        solver.load()  # before the journal, so that a wrong model name costs no progress
        journal = solve_resumably(solver, problems, partial, "solving", trees is not None)
        if trees:
            write_jsonl(trees, (entry["tree"] for entry in journal))
        options.emit((entry["row"] for entry in journal), output)
        verdicts = Counter(entry["row"]["correct"] for entry in journal)
        statuses = Counter(entry["row"]["status"] for entry in journal)
    for status in filter(statuses.get, _WHY):
        notice(f"{statuses[status]} of {len(problems)} have no answer: {_WHY[status]}")
    if graded := verdicts[True] + verdicts[False]:
        notice(f"{verdicts[True]} of {graded} correct ({verdicts[True] / graded:.1%})")
