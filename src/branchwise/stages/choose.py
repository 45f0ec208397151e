"""Try an entry of `searches` on validation: choose among its candidates, and calibrate it."""

import itertools
from collections import defaultdict
from statistics import fmean

from branchwise.files import Row, write_json
from branchwise.progress import notice
from branchwise.reports.options import rule_of
from branchwise.reports.runs import voting_curves
from branchwise.rows import SolveRow
from branchwise.search.confidence import fit_calibration
from branchwise.search.methods.sample import SAMPLES
from branchwise.solver.choosing import Showing, cheapest_first, choose
from branchwise.stages.evaluation import Rewards, Searched, evaluate, rewards_of
from branchwise.stages.runtime import StageRun
from branchwise.workspace import layout
from branchwise.workspace.run_plan import ON_VALIDATION, evaluations
from branchwise.workspace.sections import SearchRun, candidates


def main(run: StageRun) -> None:
    params, name = run.params, run.entry
    entry, evaluation = params.run(name), evaluations(params)[name]
    rivals = candidates(evaluation.settings)
    is_an_option = entry.split == "test" and not entry.only  # the report chooses among those
    choice: Row = {"format_version": 1}
    with run.resumable() as scratch:
        # All are searched before any is read, so that shards take part in each.
        entries = rivals or {name: evaluation.settings}
        plan = {
            f"{rival} on validation": evaluation._replace(
                settings=own | ON_VALIDATION, stands_for=entry.split
            )
            for rival, own in entries.items()
            if rivals or entry.calibrate or is_an_option
        }
        tried = dict(zip(entries, evaluate(params, plan, scratch).values(), strict=False))
        if tried:
            choice |= _choice(tried, entry, rewards_of(params))
    if rivals:
        scores = ", ".join(
            f"{rival} {one['score']:.3f}" for rival, one in choice["choices"].items()
        )
        notice(f"{name}: {choice['chosen']} is the cheapest of the best on validation ({scores})")
    write_json(layout.choice_of(name), choice)


def _choice(tried: dict[str, Searched], entry: SearchRun, rewards: Rewards | None) -> Row:
    curves = {
        rival: voting_curves(journals, solver.task.equivalent, solver.settings, solver.score_range)
        for rival, (_, journals, solver) in tried.items()
        if solver.settings.has_fixed_samples and not rewards
    }
    showings = {rival: _showing(one.rows, rewards) for rival, one in tried.items()}
    showings |= {rival: _over_draws(rival, showings[rival], tried, curves) for rival in curves}
    winner = choose(cheapest_first(showings), entry.choose_within)

    def figures(showing: Showing) -> Row:
        return {"score": showing.score, "tokens": showing.tokens, "problems": len(showing.each)}

    choice: Row = {"validation": figures(showings[winner])}
    if entry.choose:
        choice |= {"chosen": winner, "choices": {n: figures(one) for n, one in showings.items()}}
    if entry.calibrate and not rewards:
        equivalent = tried[winner].solver.task.equivalent
        choice["calibration"] = fit_calibration(tried[winner].rows, equivalent)
    if winner in curves:
        choice["validation"]["votes"] = {
            rule: [point["accuracy"] for point in own]
            for rule, own in itertools.groupby(curves[winner]["points"], lambda p: p["rule"])
        }
    return choice


def _showing(rows: list[SolveRow], rewards: Rewards | None) -> Showing:
    merits = defaultdict(list)
    for row, merit in zip(
        rows, rewards(rows) if rewards else (r["correct"] for r in rows), strict=True
    ):
        if merit is not None:
            merits[row["question"]].append(merit)
    each = {question: fmean(own) for question, own in merits.items()}
    return Showing.of(each, fmean(row["tokens"]["sampled"] for row in rows))


def _over_draws(
    rival: str, showing: Showing, tried: dict[str, Searched], curves: dict[str, Row]
) -> Showing:
    """A vote's mean over the ways to pick its samples from those of a larger one like it."""

    def size(name: str) -> int:
        return tried[name].solver.settings.n or SAMPLES

    def kind(name: str) -> Row:
        return tried[name].solver.settings.model_dump(exclude={"n"})

    largest = max((name for name in curves if kind(name) == kind(rival)), key=size)
    solved = curves[largest]["solved"].get(rule_of(tried[rival].about))
    if largest == rival or not solved or tried[rival].solver.settings.budget:
        return showing
    pairs = zip(tried[largest].rows, solved, strict=True)
    each = {row["question"]: own[size(rival) - 1] for row, own in pairs if own}
    return Showing.of(each, showing.tokens)
