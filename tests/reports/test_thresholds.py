"""Picking a threshold for a goal, and what it may promise."""

import numpy as np
import pytest

from branchwise.reports.thresholds import Curve, Point, told
from branchwise.solver.goals import Goal

SHARES = np.linspace(1, 0, 21)


def curve_of(size, seed=0):
    """The cheap search solves 60%, and the costly one 95%. The least sure go on first."""
    rng = np.random.default_rng(seed)
    sure = rng.random(size)
    cheap, costly = rng.random(size) < 0.2 + 0.8 * sure, rng.random(size) < 0.95
    points = []
    for share in SHARES:
        tokens = 10.0 + 100 * (sure < share)
        right = np.where(sure < share, costly, cheap).astype(float)
        points.append(Point({"escalate_below": [share]}, right, tokens, tokens))
    return Curve(points, np.arange(size))


def true_accuracy(share):
    return 0.95 * share + 0.2 * (1 - share) + 0.4 * (1 - share**2)


@pytest.mark.parametrize(
    "goal, least", [({"wanted_accuracy": 0.85}, 0.85), ({"wanted_loss": 0.05}, 0.9)]
)
def test_a_promise_holds_about_nine_times_in_ten_and_still_saves(goal, least):
    picks = [curve_of(300, seed).pick(Goal(**goal)) for seed in range(150)]
    assert {outcome for _, outcome in picks} == {"met"}
    assert np.mean([true_accuracy(SHARES[at]) >= least for at, _ in picks]) >= 0.85
    assert np.mean([SHARES[at] for at, _ in picks]) < 0.8


@pytest.mark.parametrize(
    "size, goal, words",
    [
        (300, {"wanted_accuracy": 0.999}, "No threshold reaches"),
        (300, {"wanted_cost": 5}, "the cheapest one"),
        (12, {"wanted_accuracy": 0.8}, "too few to promise"),
        (30, {"wanted_loss": 0.02}, "too few to promise"),
        (300, {"wanted_loss": 0.05}, "With 90% confidence, it loses at most"),
    ],
)
def test_a_goal_says_whether_it_is_met(size, goal, words):
    assert words in told(curve_of(size).record(Goal(**goal))["goal"])


def test_a_cost_is_kept_to_and_efforts_rise_around_it():
    curve, goal = curve_of(300), Goal(wanted_cost=50)
    at, _ = curve.pick(goal)
    assert 40 < curve.points[at].cost.mean() <= 50
    shares = [own["escalate_below"][0] for own in curve.efforts(at).values()]
    assert shares == sorted({*shares}) and shares[2] == SHARES[at]


def test_luck_on_validation_does_not_count_in_its_favour():
    rng, ones = np.random.default_rng(0), np.ones(200)
    noise = [Point({}, (rng.random(200) < 0.5).astype(float), ones, ones) for _ in range(60)]
    curve, goal = Curve(noise, np.arange(200)), Goal(wanted_cost=1)
    picked = curve.points[curve.pick(goal)[0]]
    assert curve.cross_validated(goal).right.mean() < picked.right.mean() - 0.02


def test_an_accuracy_that_no_threshold_has_is_seldom_promised():
    def curve(seed):
        rng, ones = np.random.default_rng(seed), np.ones(200)
        cheap, costly = rng.random((2, 200)) < 0.799
        rights = (np.where(np.arange(200) < 200 * share, costly, cheap) for share in SHARES)
        return Curve([Point({}, right * 1.0, ones, ones) for right in rights], np.arange(200))

    outcomes = [curve(seed).pick(Goal(wanted_accuracy=0.8))[1] for seed in range(200)]
    assert outcomes.count("met") <= 26
