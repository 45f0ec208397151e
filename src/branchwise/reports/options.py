"""The ways to answer that a report can choose among: each run, and each smaller vote within one."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from branchwise.files import Row
from branchwise.reports.metrics import MEASURES, by_question
from branchwise.reports.runs import groups_in
from branchwise.reports.statistics import paired_interval

RULES = {"majority": "majority vote", "weighted": "weighted vote", "best": "best score"}


class Option(NamedTuple):
    name: str  # in a sentence
    rule: str  # `greedy`, a rule of voting, or `search`
    tokens: float  # sampled per problem
    outcomes: Mapping[str, float]  # by question: the chance of a right answer, or the reward
    validation: float | None = None  # its result there, which alone may decide a choice
    groups: Mapping[str, int] = {}  # by question

    @property
    def mean(self) -> float:
        return fmean(self.outcomes.values())

    def less(self, other: "Option") -> tuple[float, float, float]:
        """The paired difference, with its 95% interval."""
        shared = [question for question in self.outcomes if question in other.outcomes]
        ours, theirs = ([one.outcomes[q] for q in shared] for one in (self, other))
        return paired_interval(
            ours, theirs, [self.groups[q] for q in shared] if self.groups else None
        )


def rule_of(run: Row) -> str:
    if run["method"] != "sample":
        return "greedy" if run["method"] == "greedy" else "search"
    settings = run["settings"]
    verified = settings.get("verifier") or settings.get("outcome_verifier")
    return str(settings.get("aggregate") or ("weighted" if verified else "majority"))


def options_of(name: str, run: Row, rows: Sequence[Row], solved: Mapping[str, Row]) -> list[Option]:
    """The run comes first. `solved` has, by rule, each problem's chance with 1, 2, ... samples."""
    rule, first_seed, validation = rule_of(run), rows[: run["problems"]], run.get("validation", {})
    questions = [row["question"] for row in first_seed]
    groups = dict(zip(questions, groups_in(first_seed), strict=True))
    outcomes = by_question(rows, MEASURES["reward" if "reward" in run else "accuracy"])
    kind = "greedy decoding" if rule == "greedy" else RULES.get(rule, f"method {run['method']}")
    called = f"the search '{name}' ({kind})"
    found = [Option(called, rule, run["tokens"], outcomes, validation.get("score"), groups)]
    a_sample = fmean(row["tokens"]["sampled"] / max(len(row["verdicts"]), 1) for row in first_seed)
    for own in filter(solved.get, dict.fromkeys(["majority", rule])):
        how = "" if own == rule else " and aggregate: majority"
        known = {q: chances for q, chances in zip(questions, solved[own], strict=True) if chances}
        scores = dict(enumerate(validation.get("votes", {}).get(own, ()), 1))
        for n, chances in enumerate(zip(*known.values(), strict=True), 1):
            if own != rule or n * a_sample < 0.95 * run["tokens"]:  # or it is the run itself
                outcomes = dict(zip(known, chances, strict=True))
                called = f"the search '{name}' with n: {n}{how} ({RULES[own]})"
                found.append(Option(called, own, n * a_sample, outcomes, scores.get(n), groups))
    return found
