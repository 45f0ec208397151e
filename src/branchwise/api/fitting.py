"""Fitting a threshold to a goal: where a solver escalates, ends its thinking or ends its vote."""

import tempfile
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.progress import notice, progress
from branchwise.reports.runs import A_MILLION
from branchwise.reports.thresholds import Curve, Point, told
from branchwise.search.confidence import confidence, fit_calibration
from branchwise.search.settings import SearchSettings
from branchwise.solver.escalation import moves_on
from branchwise.solver.goals import Goal
from branchwise.solver.results import Candidate
from branchwise.solver.resuming import solve_showing_progress
from branchwise.solver.solver import Question, Solver
from branchwise.solver.thinking_exit import CUE
from branchwise.solver.tiers import ascents
from branchwise.tasks.patterns import groups_of
from branchwise.tasks.problem import Problem

SURENESS = (0.9999, 0.999, 0.995, 0.99, 0.98, 0.97, 0.95, 0.925, 0.9, 0.85, 0.8, 0.75, 0.7, 0.6)
EXITS, STOPS = (*SURENESS, 0.5, 0.4, 0.3, 0.2, 0.1), SURENESS[3:]
SHARES_ESCALATED = 40  # that are tried, evenly spaced


class Fit(NamedTuple):
    curve: Curve
    questions: list[str]  # that the curve is of
    calibrations: dict[str, list[float]]  # by tier


def fit_goal(
    solver: Solver | Mapping[str, Solver],
    validation: Iterable[Question],
    *,
    prices: Mapping[str, float] | None = None,
    **goal: float,
) -> Solver:
    """A solver whose threshold meets `wanted_accuracy`, `wanted_loss` or `wanted_cost`.

    Several solvers, by name and from cheap to costly, become one that escalates. `prices` has the
    price of a million tokens of each. One solver needs a `thinking_exit` or `early_stop: beta`.
    """
    wanted = Goal.parse(goal)
    whole = solver if isinstance(solver, Solver) else Solver.escalating(solver)
    wanted.check_goal(whole.settings, bool(whole.tiers))
    fit = fit_curve(whole, [*whole.problems(validation)], prices or {})
    record = fit.curve.record(wanted)
    notice(told(record["goal"]))
    if not whole.tiers:
        return whole.variant(**record["fitted"])
    tiers = (one.variant(calibration=fit.calibrations[n]) for n, one in whole.tiers.items())
    return whole.with_tiers(tiers, **record["fitted"])


def never_stopping(settings: SearchSettings) -> Row:
    """The changes with which a search draws all that any threshold of it would."""
    return {"exit_confidence": 1} if settings.exits_thinking else {"early_stop": "none"}


def fit_curve(solver: Solver, problems: Sequence[Problem], prices: Mapping[str, float]) -> Fit:
    """`prices` are by tier, or have one entry if there are no tiers."""
    if solver.tiers and prices and (unpriced := solver.tiers.keys() - prices.keys()):
        raise InputError(f"the tier '{min(unpriced)}' has no price, and others have one")
    if not problems or (solver.task.needs_gold and any(one.gold is None for one in problems)):
        raise InputError("a goal is fitted on problems that have answers")
    calibrations: dict[str, list[float]] = {}
    if solver.tiers:
        points, calibrations = _escalations(solver, problems, prices)
    else:
        thorough = solver.variant(least_confidence=0, **never_stopping(solver.settings))
        points = (_exits if solver.settings.exits_thinking else _stops)(thorough, problems)
        price = next(iter(prices.values()), A_MILLION) / A_MILLION
        points = [point._replace(cost=price * point.tokens) for point in points]
    graded = ~np.isnan(np.sum([point.right for point in points], axis=0))
    if not graded.any():
        raise InputError("a goal cannot be fitted, as no validation problem could be graded")
    questions = [problem.question for problem in problems]
    groups = np.array(groups_of(questions, [problem.group or "" for problem in problems]))
    kept = [question for question, own in zip(questions, graded, strict=True) if own]
    return Fit(Curve(points, groups).of(graded), kept, calibrations)


def _point(settings: Row, right: Iterable[Any], tokens: Iterable[float]) -> Point:
    """None, for a problem that is ungraded, becomes NaN."""
    sampled = np.array([*tokens], dtype=float)
    return Point(settings, np.array([*right], dtype=float), sampled, sampled)


def _escalations(
    solver: Solver, problems: Sequence[Problem], prices: Mapping[str, float]
) -> tuple[list[Point], dict[str, list[float]]]:
    """All tiers get one threshold, as each one's confidence is a chance of being right."""
    count, equivalent = len(solver.tiers) - 1, solver.task.equivalent
    everywhere = solver.variant(escalate_below=[1] * count, least_confidence=0)
    climbed = []
    with progress("every tier", len(problems)) as advance:
        for ascent in ascents(everywhere, problems):
            ascent.handed.clear()
            climbed.append(ascent)
            advance()
    climbed.sort(key=lambda ascent: ascent.index)
    rows = {name: [one.results[name].row() for one in climbed] for name in solver.tiers}
    calibrations = {name: fit_calibration(own, equivalent) for name, own in rows.items()}
    sure = np.array([[confidence(r, calibrations[n], equivalent) for r in rows[n]] for n in rows])
    right = np.array([[row["correct"] for row in own] for own in rows.values()], dtype=float)
    answered = np.array([[row["answer"] is not None for row in own] for own in rows.values()])
    tokens = np.array([[row["tokens"]["sampled"] for row in own] for own in rows.values()])
    price = np.array([prices.get(name, A_MILLION) / A_MILLION for name in rows])

    def point(below: float) -> Point:
        asked = np.vstack([np.ones(len(problems)), np.cumprod(moves_on(sure[:-1], below), axis=0)])
        last = count - ((asked > 0) & answered)[::-1].argmax(axis=0)
        results = np.where(((asked > 0) & answered).any(axis=0), right[last, range(len(last))], 0)
        spent = asked * tokens
        return Point({"escalate_below": [below] * count}, results, spent.sum(axis=0), price @ spent)

    # Between two confidences, so that rounding moves no problem across.
    levels = np.unique(sure[:-1].round(4))
    between = ((levels[1:] + levels[:-1]) / 2).round(5)[::-1]
    stride = max(1, len(between) // SHARES_ESCALATED)
    return [*map(point, [1.0, *between[::stride].tolist(), 0.0])], calibrations


def _exits(solver: Solver, problems: Sequence[Problem]) -> list[Point]:
    """Replayed from the answers that were forced along each whole trace."""
    unasked = Candidate("", None, None, False)
    results = solve_showing_progress(solver, problems, "forcing answers")
    traces = [next(iter(result.candidates), unasked) for result in results]
    answers = {(at, look["answer"]) for at, one in enumerate(traces) for look in one.looks or ()}
    forced = [(at, answer) for at, answer in answers if answer is not None]
    asked = [problems[at] for at, _ in forced]
    verdicts = solver.task.grade(asked, [f"{CUE}{answer}}}" for _, answer in forced])
    is_right = {key: verdict.correct for key, verdict in zip(forced, verdicts, strict=True)}
    settings = solver.settings

    def replayed(at: int, least: float) -> tuple[bool | None, int]:
        wasted = 0
        for look in traces[at].looks or ():
            if look["confidence"] >= least and look["answer"] is not None:
                spent = look["tokens"] + look["forced"]
                return is_right[at, look["answer"]], wasted + spent
            wasted += look["forced"] * (settings.thinking_exit == "agreement")
        return traces[at].correct, (traces[at].tokens or 0) + wasted

    # It never looks, and yet closes a loop as the recorded traces did.
    never = {"exit_every": settings.max_tokens, "exit_confidence": 1}
    points = [_point(never, (one.correct for one in traces), (one.tokens or 0 for one in traces))]
    for least in EXITS:
        rule = {"exit_every": settings.exit_every, "exit_confidence": least}
        right, tokens = zip(*(replayed(at, least) for at in range(len(traces))), strict=True)
        points.append(_point(rule, right, tokens))
    return points


def _stops(solver: Solver, problems: Sequence[Problem]) -> list[Point]:
    """The first run draws all that the others replay."""
    rules: list[Row] = [{"early_stop": "none"}]
    rules += [{"early_stop": "beta", "stop_confidence": least} for least in STOPS]
    points: list[Point] = []
    with tempfile.TemporaryDirectory() as scratch:
        solver = solver.with_store(solver.store or solver.models.store_in(Path(scratch)))
        for rule in rules:
            own = solver.variant(**rule)
            results = (
                own.solve_many(problems)
                if points
                else solve_showing_progress(own, problems, "voting")
            )
            right = (one.correct for one in results)
            points.append(_point(rule, right, (one.tokens.sampled for one in results)))
    return points
