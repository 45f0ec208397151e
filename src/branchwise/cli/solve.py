"""`branchwise solve`."""

import itertools
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from branchwise.cli import options
from branchwise.errors import InputError
from branchwise.files import write_jsonl
from branchwise.pipeline import layout
from branchwise.pipeline.evaluations import best_round
from branchwise.pipeline.rounds import Home
from branchwise.progress import notice
from branchwise.search.run import UNGUIDED
from branchwise.settings import unknown
from branchwise.solver.resuming import solve_resumably
from branchwise.solver.settings import SolverSettings
from branchwise.solver.solver import Solver
from branchwise.tasks.reading import Columns, read_problems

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
) -> Solver:
    given = options.assignments("--set", assigned)
    task_settings = options.task_settings(workspace, task)
    for key in [key for key in given if key.startswith("task.")]:
        task_settings[key.removeprefix("task.")] = given.pop(key)
    if method:
        given["method"] = method
    if verifiers:
        given["verifier"] = [name for name in verifiers if name != "none"]
    SolverSettings.parse(given, where="--set")

    if workspace:
        defaults = _defaults(workspace, given, own_policy=policy is None)
        home = _best_home(workspace, round) if policy is None or round else Home()
        given = workspace.params.solver_arguments(defaults | given, workspace.root, home.verifiers)
        seed = workspace.params.seed if seed is None else seed
        if policy is None:
            policy = str(workspace.root / home.policy)
            if not Path(policy).is_dir():
                raise InputError(f"{policy} is not there yet: run `dvc repro`, or name a --policy")
    if policy is None:
        raise InputError("name a model with --policy, or run this in a workspace for the task")
    return Solver(policy, task=task_settings, seed=seed or 0, **given)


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
    unwanted = not own_policy and (given.get("method") in UNGUIDED or not trained)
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
    print(f"{result.solution}\n\nAnswer: {result.answer}")
    score = "" if result.score is None else f"score {result.score:.3f}, "
    notice(f"{solver.settings.method}: {score}{result.tokens.sampled} tokens sampled")


def solve_file(
    solver: Solver,
    source: Path,
    columns: Columns,
    limit: int | None,
    output: Path | None,
    trees: Path | None,
) -> None:
    problems = [p for _, p in itertools.islice(read_problems(source, solver.task, columns), limit)]
    with tempfile.TemporaryDirectory() as temporary:
        partial = Path(f"{output}.partial") if output else Path(temporary, "journal")
        solver.load()  # before the journal, so that a wrong model name costs no progress
        journal = solve_resumably(solver, problems, partial, "solving", trees is not None)
        if trees:
            write_jsonl(trees, (entry["tree"] for entry in journal))
        options.emit((entry["row"] for entry in journal), output)
        verdicts = Counter(entry["row"]["correct"] for entry in journal)
        partial.unlink()
    if graded := verdicts[True] + verdicts[False]:
        notice(f"{verdicts[True]} of {graded} correct ({verdicts[True] / graded:.1%})")
