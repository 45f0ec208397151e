"""The ways to answer that a report can advise, and the majority votes that it sets them against."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import NamedTuple

from branchwise.files import Row
from branchwise.reports.metrics import MEASURES, by_question
from branchwise.reports.runs import groups_in
from branchwise.reports.statistics import paired_interval

RULES = {"majority": "majority vote", "weighted": "weighted vote", "best": "best score"}


class Option(NamedTuple):
    name: str  # of its run
    rule: str  # `greedy`, a rule of voting, or `search`
    tokens: float  # sampled per problem
    outcomes: Mapping[str, float]  # by question: the chance of a right answer, or the reward
    validation: float | None = None  # its result there, which alone may decide a choice
    groups: Mapping[str, int] = {}  # by question
    kind: str = ""  # of search, in words

    @property
    def called(self) -> str:
        return f"the search '{self.name}'" + (f" ({self.kind})" if self.kind else "")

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


def is_single(run: Row) -> bool:
    """One sample is no vote, whatever rule its settings name."""
    return bool(run["method"] == "sample" and run["settings"].get("n") == 1)


def kind_of(run: Row) -> str:
    if "tiers" in run:
        return f"escalation through {', '.join(map(repr, run['tiers']))}"
    if is_single(run):
        return "one sample"
    rule = rule_of(run)
    return "greedy decoding" if rule == "greedy" else RULES.get(rule, f"method {run['method']}")


def options_of(
    name: str, run: Row, rows: Sequence[Row], solved: Mapping[str, Row], validation: float | None
) -> list[Option]:
    """The run, and then each majority vote of its samples, which no command would repeat.

    `solved` has, by rule, each problem's chance with 1, 2, ... samples.
    """
    rule, solved = ("search", {}) if is_single(run) else (rule_of(run), solved)
    first_seed = rows[: run["problems"]]
    questions = [row["question"] for row in first_seed]
    groups = dict(zip(questions, groups_in(first_seed), strict=True))
    outcomes = by_question(rows, MEASURES["reward" if "reward" in run else "accuracy"])
    kind = kind_of(run)
    kind += f", with the models of round '{name.partition('/')[0]}'" * ("/" in name)
    found = [Option(name, rule, run["tokens"], outcomes, validation, groups, kind)]
    a_sample = fmean(row["tokens"]["sampled"] / max(len(row["verdicts"]), 1) for row in first_seed)
    chances = zip(questions, solved.get("majority") or (), strict=False)
    known = {question: own for question, own in chances if own and "/" not in name}
    for n, each in enumerate(zip(*known.values(), strict=True), 1):
        outcomes = dict(zip(known, each, strict=True))
        found.append(Option("", "majority", n * a_sample, outcomes, groups=groups))
    return found
