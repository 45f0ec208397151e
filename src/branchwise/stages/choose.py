"""Try an entry of `searches` on validation: choose among its candidates, and calibrate it."""

import itertools
from statistics import fmean

from branchwise.files import Row, write_json
from branchwise.progress import notice
from branchwise.reports.runs import voting_curves
from branchwise.rows import SolveRow
from branchwise.search.confidence import fit_calibration
from branchwise.solver.choosing import Showing, choose
from branchwise.stages.evaluation import Rewards, Searched, evaluate, rewards_of
from branchwise.stages.runtime import StageRun
from branchwise.workspace import layout
from branchwise.workspace.run_plan import evaluations
from branchwise.workspace.sections import SearchRun, candidates

ON_VALIDATION = {"split": "validation", "only": None, "seeds": None, "save_trees": False}


def main(run: StageRun) -> None:
    params, name = run.params, run.entry
    entry, evaluation = params.run(name), evaluations(params)[name]
    rivals = candidates(evaluation.settings)
    is_an_option = entry.split == "test" and not entry.only  # the report chooses among those
    choice: Row = {"format_version": 1}
    with run.resumable() as scratch:
        # All are searched before any is read, so that shards take part in each.
        tried = {
            rival: evaluate(
                params,
                f"{rival} on validation",
                evaluation._replace(settings=own | ON_VALIDATION, stands_for=entry.split),
                scratch,
            )
            for rival, own in (rivals or {name: evaluation.settings}).items()
            if rivals or entry.calibrate or is_an_option
        }
        if tried:
            choice |= _choice(tried, entry, rewards_of(params))
    if rivals:
        scores = ", ".join(
            f"{rival} {one['score']:.3f}" for rival, one in choice["choices"].items()
        )
        notice(f"{name}: {choice['chosen']} is the first of the best on validation ({scores})")
    write_json(layout.choice_of(name), choice)


def _choice(tried: dict[str, Searched], entry: SearchRun, rewards: Rewards | None) -> Row:
    showings = {rival: _showing(one.rows, rewards) for rival, one in tried.items()}
    winner = choose(showings, entry.choose_within)
    _, journals, solver = tried[winner]
    choice: Row = {"validation": showings[winner]._asdict()}
    if entry.choose:
        choice |= {"chosen": winner, "choices": {n: one._asdict() for n, one in showings.items()}}
    if entry.calibrate and not rewards:
        choice["calibration"] = fit_calibration(tried[winner].rows, solver.task.equivalent)
    if solver.settings.has_fixed_samples and not rewards:
        curves = voting_curves(
            journals, solver.task.equivalent, solver.settings, solver.score_range
        )
        choice["validation"]["votes"] = {
            rule: [point["accuracy"] for point in own]
            for rule, own in itertools.groupby(curves["points"], lambda point: point["rule"])
        }
    return choice


def _showing(rows: list[SolveRow], rewards: Rewards | None) -> Showing:
    merits = rewards(rows) if rewards else [r["correct"] for r in rows if r["correct"] is not None]
    return Showing(fmean(merits or [0]), fmean(row["tokens"]["sampled"] for row in rows))
