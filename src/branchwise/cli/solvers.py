"""The solver that a command's options ask for, in a workspace or from a bundle."""

from pathlib import Path
from typing import Any

from branchwise.cli import options
from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.models.cards import PolicyCard
from branchwise.progress import notice
from branchwise.search.declaration import METHODS, declared
from branchwise.search.usage import ignoring
from branchwise.settings import unknown
from branchwise.solver import escalation
from branchwise.solver.given import FORMAT_KEYS, TaskLike, resolve_task
from branchwise.solver.settings import SolverSettings
from branchwise.solver.solver import Solver
from branchwise.tasks.prompts import POSING_KEYS
from branchwise.workspace import layout
from branchwise.workspace.run_plan import (
    Evaluation,
    best_round,
    evaluation_named,
    round_calibration,
)
from branchwise.workspace.sections import SearchRun, layered
from branchwise.workspace.solving import escalating, keeping_draws


def build_solver(
    workspace: options.Workspace | None,
    task: str | None = None,
    policy: str | None = None,
    verifiers: list[str] | None = None,
    method: str | None = None,
    seed: int | None = None,
    assigned: list[str] | None = None,
    round: str | None = None,
    search: str | None = None,
    keep_draws: bool = False,
) -> Solver:
    """`search` names the workspace's run to start from, in place of the recommended one."""
    given = options.assignments("--set", assigned)
    typed = [*given]
    task_settings = options.task_settings(workspace, task)
    asked = _take_posing(given)
    if method:
        given["method"] = method
    if verifiers:
        given["verifier"] = [name for name in verifiers if name != "none"]
    if search and not workspace:
        raise InputError("--search names a search of a workspace, so run this in one")
    start = workspace and _start(workspace, search, round, given, own_policy=policy is None)
    usual = {"method": start.settings["method"]} if start and "method" in start.settings else {}
    SolverSettings.parse(usual | given, where="--set")

    if workspace and start:
        root, params = workspace
        whole = {key: given.pop(key) for key in escalation.KEYS if key in given}

        def plain(settings: Row) -> Solver:
            settings = keeping_draws(settings, root) if keep_draws else settings
            own = policy or _workspace_policy(
                workspace, Path(settings.get("policy") or start.policy)
            )
            arguments = params.solver_arguments(settings | given, root, start.verifiers)
            posed = _posed(workspace, own, task_settings, asked, arguments.pop("thinking", None))
            return Solver(own, task=posed, seed=params.seed if seed is None else seed, **arguments)

        solver = escalating(start.settings | whole, plain)
    elif policy is None:
        raise InputError("name a model with --policy, or run this in a workspace for the task")
    else:
        solver = Solver(policy, task=task_settings | asked, seed=seed or 0, **given)
    return _warned(solver, typed)


def _posed(
    workspace: options.Workspace, policy: str, task: Row, asked: Row, thinking: bool | None
) -> TaskLike:
    """As the pipeline poses its questions to that policy, with the changes that are `asked`."""
    card = PolicyCard.find(policy)
    if workspace.params.rungs and card:  # it learned its own
        task = task | {key: card.task[key] for key in card.task.keys() & POSING_KEYS}
    if (thinking := asked.get("thinking", thinking)) is None:
        return task | asked
    posing = {key: asked[key] for key in asked.keys() & {*FORMAT_KEYS, "shots"}}
    others = {key: value for key, value in asked.items() if key not in posing}
    return resolve_task(resolve_task(task | others, [card]), [], posing | {"thinking": thinking})


def _warned(solver: Solver, typed: list[str]) -> Solver:
    warnings = [ignoring(one.settings, typed) for one in solver.parts]
    if all(warnings):
        notice(f"warning: {warnings[0]}")
    return solver


def bundled_solver(
    bundle: str, trust: bool, method: str | None, seed: int | None, changes: dict[str, Any]
) -> Solver:
    given = dict(changes)
    typed, asked = [*given], _take_posing(given)
    given |= {key: one for key, one in {"method": method, "seed": seed}.items() if one is not None}
    return _warned(Solver.from_bundle(bundle, trust=trust, task=asked, **given), typed)


def _take_posing(given: dict[str, Any]) -> dict[str, Any]:
    """Takes those that are the task's out of the settings."""
    posing = [key for key in given if key.startswith("task.") or key in FORMAT_KEYS]
    return {key.removeprefix("task."): given.pop(key) for key in posing}


def _workspace_policy(workspace: options.Workspace, policy: Path) -> str:
    if (folder := workspace.root / policy).is_dir():
        return str(folder)
    if layout.is_output(str(policy)):
        raise InputError(f"{folder} is not there yet: run `dvc repro`, or name a --policy")
    return str(policy)


def round_of(
    workspace: options.Workspace, search: str | None, round: str | None, own_policy: bool
) -> str:
    """Whose models run, or 0. Unless a round or a search is named, the best on validation."""
    root, params = workspace
    if round not in (None, "0", *params.rounds):
        raise InputError(unknown("round", str(round), ["0", *params.rounds]))
    if search and "/" in search:
        if round:
            raise InputError(f"--search {search} names its models, so leave out --round")
        return owner if (owner := search.partition("/")[0]) in params.rounds else "0"
    return round or (best_round(params, root) if own_policy and not search else None) or "0"


def _start(
    workspace: options.Workspace,
    search: str | None,
    round: str | None,
    given: dict[str, Any],
    own_policy: bool,
) -> Evaluation:
    """The settings and the models that the options then change."""
    root, params = workspace
    named = round_of(workspace, search, round, own_policy)
    own = None if named == "0" else named
    name = search or params.recommended
    start = evaluation_named(params, name, None if "/" in name else own)
    settings = dict(start.settings) if search else params.search_settings(name)
    if settings.get("escalate") and (
        own or not own_policy or given.keys() & {"method", "verifier"}
    ):
        settings = params.without_escalation(name, settings)
    if not (search or settings.get("escalate")):
        settings = _defaults(workspace, settings, given, own_policy)
    if not own_policy or "verifier" in given:  # it was fitted to the workspace's own models
        settings.pop("calibration", None)
        settings.pop("least_confidence", None)
    if own and "calibration" in settings:  # a round has its own
        settings["calibration"] = round_calibration(params, own, root)
    return start._replace(settings=settings)


def _defaults(
    workspace: options.Workspace, defaults: Row, given: Row, own_policy: bool
) -> dict[str, Any]:
    """The recommended search; for another method, only its models and the shared settings."""
    params, run = workspace.params, SearchRun.parse(defaults)
    if given.get("method", run.method) != run.method:
        models = run.model_dump(include={"verifier", "embedder"})
        thinking = run.model_dump(include={"thinking"}, exclude_none=True)
        defaults = layered(params.search, models | thinking)
    trained = all((workspace.root / layout.VERIFIERS / n).is_dir() for n in run.trained_verifiers)
    unguided = given.get("method") in METHODS and not declared(given["method"]).needs_verifier
    unwanted = not own_policy and (unguided or not trained)
    if unwanted or given.get("verifier") == []:
        needs_one = ("method", "verifier", "outcome_verifier", "aggregate", "select")
        defaults = {key: value for key, value in defaults.items() if key not in needs_one}
        defaults |= {"thinking_exit": "none"} if run.thinking_exit == "probe" else {}
    return defaults
