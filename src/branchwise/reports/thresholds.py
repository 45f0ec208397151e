"""Choosing a threshold for a goal, from what each one gives on validation."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

import numpy as np

from branchwise.files import Row
from branchwise.reports.statistics import accuracy_interval, paired_bound
from branchwise.search.tree_settings import Effort
from branchwise.solver.choosing import CLEAR, Showing, cheapest_first, choose
from branchwise.solver.goals import Goal

USUAL_LOSS = 0.01  # against the best threshold on validation, where there is no goal
FOLDS = 5
CLEAR_OF_MANY = 2.8  # standard errors; one of 40 tries gives such a lead one time in ten


class Point(NamedTuple):
    """What a threshold gives, by problem."""

    settings: Row
    right: np.ndarray
    tokens: np.ndarray
    cost: np.ndarray  # in money if there are prices, and else in tokens

    def of(self, problems: np.ndarray) -> "Point":
        return Point(self.settings, *(figures[problems] for figures in self[1:]))

    @property
    def showing(self) -> Showing:
        return Showing(float(self.right.mean()), float(self.cost.mean()))


class Curve(NamedTuple):
    points: Sequence[Point]  # from the threshold that never stops early to the most eager
    groups: np.ndarray  # of variants of one problem

    def of(self, problems: np.ndarray) -> "Curve":
        return Curve([point.of(problems) for point in self.points], self.groups[problems])

    def best(self, most_cost: float | None = None) -> int:
        showings = {at: point.showing for at, point in enumerate(self.points)}
        return choose(cheapest_first(showings), most_cost)

    def least_accuracy(self, at: int, errors: float = CLEAR) -> float:
        return accuracy_interval(self.points[at].right, self.groups, errors)[0]

    def most_loss(self, at: int) -> float:
        losses = self.points[0].right - self.points[at].right
        return paired_bound(losses, self.groups, CLEAR) if at else 0.0

    def pick(self, goal: Goal) -> tuple[int, str]:
        """A point, and whether the goal is `met`, `uncertain` or `out of reach`."""
        places, best = range(len(self.points)), self.best()
        if cost := goal.wanted_cost:
            at = self.best(cost)
            return at, "met" if self.points[at].cost.mean() <= cost else "out of reach"
        if accuracy := goal.wanted_accuracy:
            passing = [self.least_accuracy(at) >= accuracy for at in places]
            if not passing[0]:  # among so many others, one would pass by luck
                passing = [self.least_accuracy(at, CLEAR_OF_MANY) >= accuracy for at in places]
            if not any(passing):
                is_seen = self.points[best].right.mean() >= accuracy
                return best, "uncertain" if is_seen else "out of reach"
        elif loss := goal.wanted_loss:
            if paired_bound(np.zeros(len(self.groups)), None, CLEAR) > loss:
                return best, "uncertain"
            passing = [self.most_loss(at) <= loss for at in places]
        else:
            least = self.points[best].right.mean() - USUAL_LOSS
            passing = [point.right.mean() >= least for point in self.points]
        # It ends at the first that fails, as one beyond that may pass by luck (Learn then Test).
        first = passing.index(True)
        run = range(first, [*passing, False].index(False, first))
        return min(run, key=lambda at: self.points[at].cost.mean()), "met"

    def cross_validated(self, goal: Goal) -> Point:
        """Each problem's result with a threshold that was picked on other problems."""
        whole = self.points[self.pick(goal)[0]]
        figures = np.array(whole[1:], dtype=float)
        folds = np.unique(self.groups, return_inverse=True)[1] % FOLDS
        for own in (folds == fold for fold in {*folds} if folds.any()):
            figures[:, own] = self.points[self.of(~own).pick(goal)[0]].of(own)[1:]
        return Point(whole.settings, *figures)

    def efforts(self, at: int) -> dict[str, Row]:
        """`medium` is the point that was picked. Two are cheaper, and two are more accurate."""
        costs = [float(point.cost.mean()) for point in self.points]
        least, own, most = min(costs), costs[at], max(costs[self.best()], costs[at])
        limits = {"minimal": least, "low": (least + own) / 2, "high": (own + most) / 2, "max": most}
        places = {effort: self.best(max(limit, 1e-12)) for effort, limit in limits.items()}
        places |= {effort: at for effort in ("high", "max") if costs[places[effort]] < own}
        places["medium"] = at
        return {effort: self.points[places[effort]].settings for effort in get_args(Effort)}

    def record(self, goal: Goal) -> Row:
        """What is stored of a fit. Its `fitted` are the settings that it comes to."""
        at, outcome = self.pick(goal)
        points = [
            {"accuracy": point.showing.score, "cost": point.showing.tokens} | point.settings
            for point in self.points
        ]
        figures = {"wanted": goal.wanted, "outcome": outcome, "problems": len(self.groups)}
        figures |= {"least_accuracy": self.least_accuracy(at), "most_loss": self.most_loss(at)}
        is_priced = (self.points[0].cost != self.points[0].tokens).any()
        figures |= {"unit": "money" if is_priced else "tokens", "picked": at, "curve": points}
        return {"fitted": self.points[at].settings | {"efforts": self.efforts(at)}, "goal": figures}


def cost_of(cost: float, unit: str) -> str:
    return f"{cost:,.0f} tokens" if unit == "tokens" else f"{cost:.3g}"


def told(goal: Row) -> str:
    """Of a fit's record, in words."""
    own, full = goal["curve"][goal["picked"]], goal["curve"][0]
    problems = f"{goal['problems']} validation problems"
    text = f"On {problems} it solves {own['accuracy']:.1%} for {cost_of(own['cost'], goal['unit'])}"
    text += f" each, and never stopping early solves {full['accuracy']:.1%} for "
    text += f"{cost_of(full['cost'], goal['unit'])}."
    if not goal["wanted"]:
        return text
    ((key, wanted),) = goal["wanted"].items()
    if goal["outcome"] == "out of reach":
        nearest = "cheapest" if key == "wanted_cost" else "most accurate"
        return f"No threshold reaches {key}: {wanted:g}, so it has the {nearest} one. {text}"
    if goal["outcome"] == "uncertain":
        few = f"{problems} are too few to promise {key}: {wanted:g}"
        return f"{few}, so it has the most accurate threshold. {text}"
    bounds = {
        "wanted_accuracy": f" its accuracy is at least {goal['least_accuracy']:.1%}",
        "wanted_loss": f" it loses at most {100 * max(goal['most_loss'], 0):.1f} points",
    }
    bound = f" With 90% confidence,{bounds[key]}." if key in bounds else ""
    return f"It meets {key}: {wanted:g}. {text}{bound}"
