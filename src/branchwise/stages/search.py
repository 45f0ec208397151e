"""Evaluate an entry of `searches`, or the models of a round or of a baseline."""

import itertools
import math
import re
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from branchwise.data.outcomes import Outcomes
from branchwise.errors import InputError
from branchwise.files import Row, atomic
from branchwise.journal import Journal
from branchwise.progress import notice
from branchwise.reports.runs import has_curves, save_curves, save_run, voting_curves
from branchwise.search.confidence import fit_calibration
from branchwise.search.usage import ignoring
from branchwise.solver.resuming import solve_resumably
from branchwise.solver.solver import Solver
from branchwise.stages.runtime import StageRun
from branchwise.tasks.registry import load_task
from branchwise.tasks.splits import task_of_split
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.params import Params, SearchRun, candidates
from branchwise.workspace.run_plan import Evaluation, evaluations
from branchwise.workspace.stored_pools import stored_pool

Rewards = Callable[[Sequence[Row]], list[float]]
ON_VALIDATION = {"split": "validation", "only": None, "seeds": None, "save_trees": False}


class Searched(NamedTuple):
    about: Row
    journals: dict[int, Journal]  # by seed
    score_range: tuple[float, float]
    validation: dict[int, Journal] | None = None  # of the same search, if it was chosen there


def evaluate(params: Params, plan: Mapping[str, Evaluation]) -> None:
    task = load_task(params.task)
    rewards = None if task.checkable else Outcomes(task, params.reward_in(), []).rewards
    for name in plan.keys() & params.searches.keys():
        run = params.run(name)
        if not run.choose and (warning := ignoring(run, params.searches[name])):
            notice(f"warning: searches.{name}: {warning}")
    # All are searched before any is stored, so that shards take part up to the first choice.
    searched = {
        name: _search_best(params, name, evaluation, rewards) for name, evaluation in plan.items()
    }
    for name in searched.keys() & params.searches.keys():
        run = params.run(name)
        is_an_option = run.split == "test" and not run.only  # the report chooses among those
        if (run.calibrate or is_an_option) and not searched[name].validation:
            held_out = _on_validation(plan[name], plan[name].settings)
            journals = _search(params, f"{name}-validation", held_out).journals
            searched[name] = searched[name]._replace(validation=journals)
    for name, (about, journals, score_range, validation) in searched.items():
        run = SearchRun.parse(plan[name].settings | about["settings"])
        equivalent = task_of_split(run.split, task).equivalent
        if run.calibrate and validation and task.checkable:
            graded = [entry["row"] for entry in validation[params.seed]]
            about["settings"]["calibration"] = fit_calibration(graded, task.equivalent)
        if validation:
            about["validation"] = _figures(validation[params.seed], rewards)
            if has_curves(run) and task.checkable:
                points = voting_curves(validation, task.equivalent, run, score_range)["points"]
                about["validation"]["votes"] = {
                    rule: [point["accuracy"] for point in own]
                    for rule, own in itertools.groupby(points, lambda point: point["rule"])
                }
        with atomic(plan[name].folder) as folder:
            save_run(folder, about, journals, equivalent, run.save_trees, rewards)
            if has_curves(run) and task.checkable:
                save_curves(folder, journals, equivalent, run, score_range)


def _on_validation(evaluation: Evaluation, settings: Row) -> Evaluation:
    split = SearchRun.parse(settings).split
    return evaluation._replace(settings=settings | ON_VALIDATION, stands_for=split)


def _search_best(
    params: Params, name: str, evaluation: Evaluation, rewards: Rewards | None
) -> Searched:
    """With `choose`, the candidate that does best on validation."""
    if not (rivals := candidates(evaluation.settings)):
        return _search(params, name, evaluation)
    tried = {
        rival: _search(params, f"{name}-{rival}", _on_validation(evaluation, own))
        for rival, own in rivals.items()
    }
    figures = {rival: _figures(one.journals[params.seed], rewards) for rival, one in tried.items()}
    winner = best_within(figures, SearchRun.parse(evaluation.settings).choose_within)
    scores = ", ".join(f"{rival} {found['score']:.3f}" for rival, found in figures.items())
    notice(f"{name}: {winner} is the first of the best on validation ({scores})")
    searched = _search(params, name, evaluation._replace(settings=rivals[winner]))
    about = searched.about | {"chosen": winner, "choices": figures}
    return searched._replace(about=about, validation=tried[winner].journals)


def _figures(journal: Journal, rewards: Rewards | None) -> Row:
    rows = [entry["row"] for entry in journal]
    merits = rewards(rows) if rewards else [r["correct"] for r in rows if r["correct"] is not None]
    return {"score": fmean(merits or [0]), "tokens": fmean(r["tokens"]["sampled"] for r in rows)}


def best_within(figures: Mapping[str, Row], most_tokens: int | None) -> str:
    """Of equals, the first wins."""
    cheapest = min(one["tokens"] for one in figures.values())
    limit = max(most_tokens or math.inf, cheapest)
    affordable = (name for name, one in figures.items() if one["tokens"] <= limit)
    return max(affordable, key=lambda name: figures[name]["score"])


def _search(params: Params, name: str, evaluation: Evaluation) -> Searched:
    run = SearchRun.parse(evaluation.settings)
    arguments = params.solver_arguments(evaluation.settings, verifiers=evaluation.verifiers)
    problems = load_problems(layout.PROBLEMS / f"{run.split}.jsonl")
    if run.file_budget and evaluation.stands_for:
        whole = load_problems(layout.PROBLEMS / f"{evaluation.stands_for}.jsonl")
        arguments["file_budget"] = max(1, run.file_budget * len(problems) // len(whole))
    solver = Solver(evaluation.policy, **arguments)
    solver.task.most_ungraded = params.task.most_ungraded
    solver.task.grader = task_of_split(run.split, solver.task).grader
    if evaluation.policy == layout.POLICY:
        solver.pool = stored_pool(params, run, run.split)
    if not (problems := [p for p in problems if re.search(run.only or "", p.question)]):
        raise InputError(f"searches.{name}.only: no question of {run.split} matches")

    # The journals are kept, so that a run is not searched again for a verifier that it never uses.
    journals = {}
    for seed in run.seeds or [params.seed]:
        solver.seed, journal = seed, layout.PROGRESS / f"search-{name}" / str(seed)
        journals[seed] = solve_resumably(solver, problems, journal, name, run.save_trees)
    about = {
        "method": run.method,
        "settings": solver.settings.model_dump(mode="json", exclude_unset=True),
        "policy": solver.policy,
        "verifiers": arguments["verifier"],
        "round": evaluation.round,
        "split": run.split,
        "seeds": list(journals),
    }
    return Searched(about, journals, solver.score_range)


def main(run: StageRun) -> None:
    params = run.params
    plan = evaluations(params)
    evaluate(params, {name: plan[name] for name in plan if name.split("/")[0] == run.entry})
