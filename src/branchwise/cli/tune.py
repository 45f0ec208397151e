"""`branchwise tune`."""

from collections.abc import Sequence
from pathlib import Path

from branchwise.cli import options
from branchwise.cli.solvers import build_solver
from branchwise.data.outcomes import Outcomes
from branchwise.errors import InputError
from branchwise.files import Row, atomic
from branchwise.reports import tables
from branchwise.reports.metrics import collect_metrics
from branchwise.reports.runs import save_run
from branchwise.rows import SolveRow
from branchwise.solver import escalation
from branchwise.solver.resuming import solve_resumably
from branchwise.solver.tuner import RUNGS, UNSET, Tuner, narrowed
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.editing import change_params
from branchwise.workspace.sections import SearchRun
from branchwise.workspace.solving import replay_stored


def run_tune(budget: int, trials: int, adopt: bool) -> None:
    root, params = workspace = options.required_workspace()
    solver = build_solver(workspace, keep_draws=True)
    solver = solver.main
    validation = load_problems(root / layout.VALIDATION)
    if len(validation) < RUNGS:
        raise InputError(f"tuning needs {RUNGS} validation problems at least")
    stored = None
    if params.pools and Path(solver.policy) == root / layout.POLICY:
        replay_stored(solver, params, "validation", root)
        pool = params.pools.get("validation")
        stored = {"n": pool.samples if pool else params.rollouts.validation_samples}
        stored["temperature"] = params.rollouts.sampling.get("temperature", UNSET["temperature"])
    outcomes = Outcomes(solver.task, params.reward_in(root), [])
    reward = None if solver.task.checkable else outcomes.rewards

    def quality(rows: Sequence[SolveRow]) -> list[float]:
        return reward(rows) if reward else graded(rows)

    def graded(rows: Sequence[SolveRow]) -> list[float]:
        ungraded = solver.task.count_ungraded(len(rows), "problems")
        for row in rows:
            ungraded.add(row.get("ungraded"))
        ungraded.settle()
        return [float(row["correct"]) for row in rows if row["correct"] is not None]

    def search_of(name: str) -> Row:
        own = params.without_escalation(name, params.search_settings(name))
        return SearchRun.parse(own).model_dump(
            include=UNSET.keys() - {"budget", "calibration", *escalation.KEYS}, exclude_unset=True
        )

    sampler = next((n for n in params.searches if params.run(n).method == "sample"), None)
    plain = search_of(sampler or params.recommended).items()
    best_of_n = {key: value for key, value in plain if key == "temperature"}
    rivals = {
        "default": search_of(params.recommended) | narrowed(solver.settings, budget),
        "best-of-n": best_of_n | {"method": "sample", "aggregate": "best"},
    }
    tuner, name = Tuner(solver, validation, budget, quality), f"tuned-{budget}"
    scratch = root / layout.PROGRESS / name / solver.identity(validation, budget)
    scratch.mkdir(parents=True, exist_ok=True)
    winner = tuner.winner([*rivals.values()], trials, scratch / "trials", stored)

    # The choice is stored before any test problem is seen.
    recommended = params.without_escalation(params.recommended, params.searches[params.recommended])
    entry = {key: value for key, value in recommended.items() if key not in UNSET}  # its models
    entry |= {key: UNSET[key] for key in params.search if key in UNSET}  # which it would inherit
    entry |= winner | {"budget": budget}
    change_params(root, {f"searches.{name}": entry})

    test, folders = load_problems(root / layout.PROBLEMS / "test.jsonl"), {}
    for run, settings in ({name: winner} | rivals).items():
        variant = tuner.variant(settings)
        journal = solve_resumably(variant, test, scratch / run, f"{run} on test")
        about = {"method": variant.settings.method, "settings": settings, "split": "test"}
        folders[run] = root / layout.TUNING / name / run
        with atomic(folders[run]) as folder:
            equivalent = solver.task.equivalent
            save_run(folder, about, {variant.seed: journal}, equivalent, False, reward)
    if adopt:  # last, as an interrupted run has to resume against the same default
        change_params(root, {"recommended": name})
    print(f"searches.{name} is now in {layout.PARAMS}{', and recommended' * adopt}: {winner}\n")
    print(tables.markdown(tables.results(collect_metrics(folders, {}))), end="")
