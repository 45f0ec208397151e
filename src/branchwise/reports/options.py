"""The ways to answer that a report can choose among: each run, and each smaller vote within one."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from branchwise.files import Row
from branchwise.reports.metrics import MEASURES, by_question
from branchwise.reports.statistics import paired_interval

RULES = {"majority": "majority vote", "weighted": "weighted vote", "best": "best score"}


class Option(NamedTuple):
    name: str  # in a sentence
    rule: str  # `greedy`, a rule of voting, or `search`
    tokens: float  # sampled per problem
    outcomes: Mapping[str, float]  # by question: the chance of a right answer, or the reward

    @property
    def mean(self) -> float:
        return fmean(self.outcomes.values())

    def less(self, other: "Option") -> tuple[float, float, float]:
        """The paired difference, with its 95% interval."""
        return paired_interval(
            [*self.outcomes.values()], [other.outcomes[q] for q in self.outcomes]
        )


def rule_of(run: Row) -> str:
    if run["method"] != "sample":
        return "greedy" if run["method"] == "greedy" else "search"
    settings = run["settings"]
    verified = settings.get("verifier") or settings.get("outcome_verifier")
    return str(settings.get("aggregate") or ("weighted" if verified else "majority"))


def options_of(name: str, run: Row, rows: Sequence[Row], solved: Mapping[str, Row]) -> list[Option]:
    """`solved` has, by rule, each problem's chance with 1, 2, ... of the run's samples."""
    rule, outcomes = (
        rule_of(run),
        by_question(rows, MEASURES["reward" if "reward" in run else "accuracy"]),
    )
    kind = "greedy decoding" if rule == "greedy" else RULES.get(rule, f"method {run['method']}")
    found = [Option(f"the search '{name}' ({kind})", rule, run["tokens"], outcomes)]
    first_seed = rows[: run["problems"]]
    a_sample = fmean(row["tokens"]["sampled"] / max(len(row["verdicts"]), 1) for row in first_seed)
    for own in filter(solved.get, dict.fromkeys(["majority", rule])):
        how = "" if own == rule else " and aggregate: majority"
        for n, chances in enumerate(zip(*solved[own], strict=True), 1):
            if own != rule or n * a_sample < 0.95 * run["tokens"]:  # or it is the run itself
                outcomes = dict(zip((row["question"] for row in first_seed), chances, strict=True))
                called = f"the search '{name}' with n: {n}{how} ({RULES[own]})"
                found.append(Option(called, own, n * a_sample, outcomes))
    return found
