"""Measure an entry of `searches`, or the models of a rung, a round or a baseline."""

from pathlib import Path
from statistics import fmean

from branchwise.files import Row, atomic, write_json
from branchwise.progress import notice
from branchwise.reports.runs import save_curves, save_run
from branchwise.rows import SolveRow
from branchwise.search.confidence import fit_calibration
from branchwise.search.usage import ignoring
from branchwise.solver.operations import operations
from branchwise.stages.evaluation import Rewards, Searched, evaluate, rewards_of
from branchwise.stages.runtime import StageRun
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import choice_of, decided, evaluations
from branchwise.workspace.rungs import RECORD, records
from branchwise.workspace.sections import SearchRun

CHOICE_KEYS = ("chosen", "choices", "validation", "goal", "untried")  # that a run's summary repeats


def main(run: StageRun) -> None:
    params, owner = decided(run.params), run.entry
    plan = {name: one for name, one in evaluations(params).items() if name.split("/")[0] == owner}
    if rung := records(params.rungs).get(owner):
        write_json(layout.RUNG_REPORTS / owner / RECORD, rung)
        plan = plan if rung["kept"] else {}
    choice, rewards = {}, rewards_of(params)
    if (entry := run.params.searches.get(owner)) is not None:
        choice = {key: value for key, value in choice_of(owner).items() if key in CHOICE_KEYS}
        is_plain = not entry.keys() & {"choose", "escalate"}
        if is_plain and (warning := ignoring(params.run(owner), entry)):
            notice(f"warning: searches.{owner}: {warning}")
    with run.resumable() as scratch:
        # All are searched before any is stored, so that shards take part in each.
        searched = evaluate(params, plan, scratch)
        fitted = _calibrated(params, owner, searched, scratch) if owner in params.rounds else {}
        for name, own in (searched | fitted).items():
            (about, journals, solver), rows = own, own.rows
            settings, equivalent = SearchRun.parse(plan[name].settings), solver.task.equivalent
            if settings.calibrate and name not in (*params.searches, *fitted):
                about["settings"].pop("calibration", None)  # that fit is of other models
            about["operations"] = operations(solver, rows)
            if rewards and settings.reward_candidates:
                about["candidate_rewards"] = _of_candidates(rows, rewards)
            with atomic(plan[name].folder) as folder:
                save_run(folder, about | choice, journals, equivalent, settings.save_trees, rewards)
                if solver.settings.has_fixed_samples and not rewards:
                    save_curves(folder, journals, equivalent, solver.settings, solver.score_range)


def _calibrated(
    params: Params, round: str, searched: dict[str, Searched], scratch: Path
) -> dict[str, Searched]:
    """A round's search with a confidence of its own. One that withholds by it is replayed."""
    own = evaluations(params)[name := f"{round}/search"]
    run, validation = SearchRun.parse(own.settings), searched[f"{round}/validation"]
    if not run.calibrate or params.reward.model:
        return {}
    fitted = {"calibration": fit_calibration(validation.rows, validation.solver.task.equivalent)}
    if run.least_confidence:
        again = {name: own._replace(settings=own.settings | fitted)}
        return evaluate(params, again, scratch / "calibrated")
    about = searched[name].about
    return {name: searched[name]._replace(about=about | {"settings": about["settings"] | fitted})}


def _of_candidates(rows: list[SolveRow], rewards: Rewards) -> Row:
    """Means over the problems, as in TS-LLM's table 10."""
    each = [
        rewards([row | {"solution": one["solution"]} for one in row["candidates"]] or [row])
        for row in rows
    ]
    return {
        "count": fmean(map(len, each)),
        "mean": fmean(map(fmean, each)),
        "best": fmean(map(max, each)),
    }
