"""Measure an entry of `searches`, or the models of a rung, a round or a baseline."""

from statistics import fmean

from branchwise.files import Row, atomic, write_json
from branchwise.progress import notice
from branchwise.reports.runs import save_curves, save_run
from branchwise.rows import SolveRow
from branchwise.search.confidence import fit_calibration
from branchwise.search.usage import ignoring
from branchwise.solver.operations import operations
from branchwise.stages.evaluation import Rewards, evaluate, rewards_of
from branchwise.stages.runtime import StageRun
from branchwise.workspace import layout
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
        for name, (about, journals, solver) in searched.items():
            settings, equivalent = SearchRun.parse(plan[name].settings), solver.task.equivalent
            if settings.calibrate and name not in params.searches:  # that fit is of other models
                about["settings"].pop("calibration", None)
                validation = searched.get(f"{owner}/validation")
                if validation and name == f"{owner}/search" and not rewards:
                    about["settings"]["calibration"] = fit_calibration(validation.rows, equivalent)
            about["operations"] = operations(solver, searched[name].rows)
            if rewards and settings.reward_candidates:
                about["candidate_rewards"] = _of_candidates(searched[name].rows, rewards)
            with atomic(plan[name].folder) as folder:
                save_run(folder, about | choice, journals, equivalent, settings.save_trees, rewards)
                if solver.settings.has_fixed_samples and not rewards:
                    save_curves(folder, journals, equivalent, solver.settings, solver.score_range)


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
