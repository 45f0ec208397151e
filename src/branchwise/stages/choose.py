"""Try an entry of `searches` on validation: choose among its candidates, fit and calibrate it."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from branchwise.api.fitting import fit_curve, never_stopping
from branchwise.files import Row, fingerprint, read_versioned, write_json
from branchwise.progress import notice
from branchwise.reports.options import rule_of
from branchwise.reports.runs import A_MILLION, voting_curves
from branchwise.reports.thresholds import told
from branchwise.rows import SolveRow
from branchwise.runtime.shards import ShardDone, current_shard
from branchwise.search.confidence import fit_calibration
from branchwise.search.methods.sample import SAMPLES
from branchwise.solver.choosing import Showing, cheapest_first, choose
from branchwise.stages.evaluation import Rewards, Searched, evaluate, rewards_of, solver_of
from branchwise.stages.runtime import StageRun
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.run_plan import (
    ALL_ANSWERS,
    ON_VALIDATION,
    START,
    Evaluation,
    evaluations,
    settled,
)
from branchwise.workspace.sections import SearchRun, candidates


class Tried(NamedTuple):
    choice: Row  # as it is stored
    showing: Showing
    cost: float | None = None  # of a problem, if there are prices
    searched: Searched | None = None  # unless it has a threshold that was fitted


class Validation:
    """Of one entry, with its candidates and tiers. Each search among them runs once."""

    def __init__(self, params: Params, name: str, scratch: Path) -> None:
        self._params, self._name, self._scratch = params, name, scratch
        self._rewards, self._split = rewards_of(params), params.run(name).split
        self._searched: dict[str, Searched] = {}
        self._labels: dict[str, str] = {}  # by the hash of their settings

    def tried(self, settings: Row) -> Tried:
        # All are searched before any is read, so that shards take part in each.
        self._labels = {fingerprint(own): rival for rival, own in candidates(settings).items()}
        self._search([*map(_thorough, self._params.plain_searches(self._name, settings))])
        if current_shard():
            raise ShardDone
        return self._try(settings)

    def _evaluation(self, settings: Row) -> Evaluation:
        own = settings | ON_VALIDATION | ALL_ANSWERS
        return Evaluation(Path(), own, START.policy, stands_for=self._split)

    def _search(self, searches: list[Row]) -> list[Searched]:
        labels = [f"{self._label(own)} on validation" for own in searches]
        plan = dict(zip(labels, map(self._evaluation, searches), strict=True))
        new = {label: one for label, one in plan.items() if label not in self._searched}
        self._searched |= evaluate(self._params, new, self._scratch)
        return [self._searched[label] for label in labels]

    def _label(self, settings: Row) -> str:
        number = f"{self._name}, part {len(self._labels)}" if self._labels else self._name
        return self._labels.setdefault(fingerprint(settings), number)

    def _try(self, settings: Row) -> Tried:
        run = SearchRun.parse(settings)
        if run.choose:
            return self._chosen(candidates(settings), run.choose_within)
        if run.escalate or run.is_fitted:
            return self._fitted(settings, run)
        (searched,) = self._search([settings])
        showing = _showing(searched.rows, self._rewards)
        return Tried({}, showing, run.price and run.price * showing.tokens / A_MILLION, searched)

    def _chosen(self, rivals: dict[str, Row], most_tokens: int | None) -> Tried:
        tried = {rival: self._try(own) for rival, own in rivals.items()}
        votes = {
            rival: one.searched
            for rival, one in tried.items()
            if one.searched and one.searched.solver.settings.has_fixed_samples and not self._rewards
        }
        curves = {
            rival: voting_curves(own, solver.task.equivalent, solver.settings, solver.score_range)
            for rival, (_, own, solver) in votes.items()
        }
        showings = {rival: one.showing for rival, one in tried.items()}
        showings |= {rival: _over_draws(rival, showings[rival], votes, curves) for rival in votes}
        ordered = cheapest_first(showings)
        if all(one.cost for one in tried.values()):
            ordered = {n: showings[n] for n in sorted(tried, key=lambda n: tried[n].cost or 0)}
        winner = choose(ordered, most_tokens)
        scores = ", ".join(f"{rival} {one.score:.3f}" for rival, one in showings.items())
        notice(f"{self._name}: {winner} is the cheapest of the best on validation ({scores})")
        choice = {"chosen": winner, "choices": {n: _figures(one) for n, one in showings.items()}}
        return tried[winner]._replace(
            choice=tried[winner].choice | choice, showing=showings[winner]
        )

    def _fitted(self, settings: Row, run: SearchRun) -> Tried:
        params, name = self._params, self._name
        tiers = params.tiers(name, settings)
        choice: Row = (
            {"tiers": {n: self._try(own).choice for n, own in tiers.items()}} if tiers else {}
        )
        whole = settled(params, name, settings, choice)
        solver = solver_of(params, self._evaluation(whole))
        prices = {
            n: own["price"]
            for n, own in whole.get("escalate", {"": whole}).items()
            if own.get("price")
        }
        fit = fit_curve(solver, load_problems(layout.VALIDATION), prices)
        solver.close()
        for tier, weights in fit.calibrations.items():
            choice["tiers"][tier] = choice["tiers"][tier] | {"calibration": weights}
        if not run.is_fitted:  # its thresholds are the user's own
            (searched,) = self._search([settled(params, name, settings, choice)])
            return Tried(choice, _showing(searched.rows, None))
        point = fit.curve.cross_validated(run)
        each = dict(zip(fit.questions, point.right.tolist(), strict=True))
        showing, cost = Showing.of(each, float(point.tokens.mean())), float(point.cost.mean())
        return Tried(choice | fit.curve.record(run), showing, cost if prices else None)

    def calibration(self, settings: Row, tried: Tried) -> Row:
        """An escalation's tiers have their own."""
        own = settled(self._params, self._name, settings, tried.choice)
        if self._rewards or own.get("escalate"):
            return {}
        searched = tried.searched or self._search([own])[0]
        return {"calibration": fit_calibration(searched.rows, searched.solver.task.equivalent)}


def main(run: StageRun) -> None:
    params, name = run.params, run.entry
    entry, settings = params.run(name), evaluations(params)[name].settings
    is_an_option = entry.split == "test" and not entry.only  # the report chooses among those
    choice: Row = {"format_version": 1}
    with run.resumable() as scratch:
        if is_an_option or entry.choose or entry.calibrate or entry.escalate or entry.is_fitted:
            validation = Validation(params, name, scratch)
            if untried := _unpromising(candidates(settings)):
                rivals = {n: own for n, own in settings["choose"].items() if n not in untried}
                settings, choice["untried"] = settings | {"choose": rivals}, untried
            tried = validation.tried(settings)
            choice |= tried.choice | {"validation": _figures(tried.showing)}
            choice |= validation.calibration(settings, tried) if entry.calibrate else {}
    if "goal" in choice:
        notice(f"{name}: {told(choice['goal'])}")
    write_json(layout.choice_of(name), choice)


def _unpromising(rivals: dict[str, Row]) -> Row:
    """The candidates whose verifier falls short of their `least_auroc`, with both figures."""
    found = {}
    for rival, run in ((rival, SearchRun.parse(own)) for rival, own in rivals.items()):
        if run.least_auroc:
            file = layout.DIAGNOSTICS / f"verifier-{run.trained_verifiers[0]}.json"
            auroc = read_versioned(file, 1).get("sibling_auroc") if file.is_file() else None
            if (auroc or 0) < run.least_auroc:
                found[rival] = {"sibling_auroc": auroc, "least_auroc": run.least_auroc}
    return found


def _thorough(settings: Row) -> Row:
    run = SearchRun.parse(settings)
    return settings | never_stopping(run) if run.wanted else settings


def _figures(showing: Showing) -> Row:
    return {"score": showing.score, "tokens": showing.tokens, "problems": len(showing.each)}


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
