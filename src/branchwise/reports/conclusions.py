"""What the results say, in a few sentences. Every claim of a difference rests on its interval."""

import math
import shlex
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

from branchwise.files import Row
from branchwise.reports.options import Option
from branchwise.solver.choosing import Showing, cheapest_first, choose

TOO_CLOSE = "too close to tell"
EQUAL_TOKENS = 0.95  # a vote that spends at least this share of an option's tokens is its equal
LEAST_DIFFERING = 6  # problems; winning all of fewer is luck more than one time in twenty
FEW_PROBLEMS = 100
SOLVED = "reports/solved.jsonl"  # for an advised command's rows, which would flood a terminal
GOOD_AUROC = 0.75
STILL_CLIMBING = 0.25  # of the unsolved problems, which doubling the samples last brought in reach

Interval = tuple[float, float, float]  # a figure, and the ends of its 95% interval


class Conclusion(NamedTuple):
    topic: str
    text: str
    command: str = ""  # that does what it advises

    def __str__(self) -> str:
        return f"{self.topic}: {self.text}" + (f"\n  `{self.command}`" if self.command else "")


def command_for(search: str, problems: Path) -> str:
    files = ["--input", problems.as_posix(), "--output", SOLVED]
    return shlex.join(["branchwise", "solve", "--search", search, *files])


class Scale(NamedTuple):
    """How results are told: as shares of the problems, or as rewards."""

    rewarded: bool = False

    def level(self, mean: float) -> str:
        return f"has a mean reward of {mean:.2f}" if self.rewarded else f"solves {mean:.1%}"

    def change(self, interval: Interval) -> str:
        if self.rewarded:
            return "{:+.2f} ({:+.2f} to {:+.2f})".format(*interval)
        return "{:+.1f} points ({:+.1f} to {:+.1f})".format(*(100 * one for one in interval))


def verdict(interval: Interval, better: str = "better", worse: str = "worse") -> str:
    _, low, high = interval
    return better if low > 0 else worse if high < 0 else TOO_CLOSE


def interval_of(versus: Row) -> Interval:
    measure = "reward" if "reward" in versus else "accuracy"
    return versus[measure], versus[f"{measure}_low"], versus[f"{measure}_high"]


def what_to_use(
    options: Sequence[Option], used: str, problems: Path, scale: Scale
) -> list[Conclusion]:
    """The best run on validation within each of three budgets, from the cheapest to the dearest.

    Unless the first option, which is the recommended search, ran there too, nothing is chosen.
    `used` is the run that `solve` and `serve` take by themselves.
    """

    def told(topic: str, best: Option) -> Conclusion:
        text = f"Use {best.called}. It {scale.level(best.mean)} with {best.tokens:,.0f} tokens."
        text += _against_baselines(best, options, scale)
        text += " solve and serve use it by default." * (best.name == used)
        return Conclusion(topic, text, command_for(best.name, problems))

    if options[0].validation is None:
        return [told("Recommended in params.yaml", options[0])]
    tried = sorted(
        (o for o in options if o.validation is not None), key=lambda o: o.rule != "greedy"
    )
    showings = cheapest_first(
        {n: Showing(o.validation or 0, o.tokens) for n, o in enumerate(tried)}
    )
    least, most = (max(pick(one.tokens for one in tried), 1) for pick in (min, max))
    chosen: dict[str, tuple[Option, list[str], int]] = {}
    for third, size in enumerate(("small", "middle", "large"), 1):
        budget = _rounded_up(most * (least / most) ** (1 - third / 3))
        best = tried[choose(showings, budget)]
        chosen[best.name] = best, [*chosen.get(best.name, (best, [], 0))[1], size], budget
    found = []
    for best, sizes, budget in chosen.values():
        size = "Any" if len(sizes) == 3 else " or ".join(sizes).capitalize()
        found.append(told(f"{size} budget, up to {budget:,} tokens per problem", best))
    if used not in chosen and (own := next((one for one in options if one.name == used), None)):
        text = f"Without --search, solve and serve use {own.called}, because params.yaml "
        text += f"recommends it. It {scale.level(own.mean)} with {own.tokens:,.0f} tokens."
        found.append(Conclusion("The default", text, command_for(used, problems)))
    return found


def _rounded_up(tokens: float) -> int:
    unit = 10 ** max(0, int(math.log10(tokens)) - 1)
    return int(math.ceil(tokens / unit) * unit)


def _against_baselines(best: Option, options: Sequence[Option], scale: Scale) -> str:
    rivals = {}
    if best.rule != "greedy" and (plain := [o for o in options if o.rule == "greedy"]):
        rivals["greedy decoding"] = plain[0]
    votes = sorted(
        (o for o in options if o.rule == "majority" and "/" not in o.name),
        key=lambda one: one.tokens,
    )
    if best.rule not in ("greedy", "majority") and votes:
        vote = next((one for one in votes if one.tokens >= EQUAL_TOKENS * best.tokens), votes[-1])
        rivals[f"a majority vote with {vote.tokens:,.0f} tokens"] = vote
    text = ""
    for name, rival in rivals.items():
        gain = best.less(rival)
        differing = sum(one != rival.outcomes.get(q, one) for q, one in best.outcomes.items())
        if differing < LEAST_DIFFERING:
            problems = f"{differing} problem{'s' * (differing != 1)}"
            text += f" It differs from {name} on only {problems}, which is too few to tell."
        else:
            text += f" Against {name} it is {verdict(gain)}: {scale.change(gain)}."
    return text


def left_out(stale: Sequence[str]) -> list[Conclusion]:
    text = f"{', '.join(map(repr, stale))} ran with other data, models or settings than the "
    text += "workspace has now. 'dvc repro' brings them up to date."
    return [Conclusion("Left out as out of date", text)] if stale else []


def too_few(problems: int) -> list[Conclusion]:
    text = f"These results are from only {problems} test problems, so take them as rough. "
    text += "Several hundred of those are needed to measure a gain of a few points."
    return [Conclusion("Too few problems", text)] if problems < FEW_PROBLEMS else []


def training(
    round: str, greedy: Row, search: Row, baselines: Row, used: str | None, scale: Scale
) -> Conclusion:
    """`greedy` and `search` are a round's differences from the first models.

    `baselines` has the difference of its greedy decoding from each of theirs.
    """
    text = ""
    for name, versus in (("greedy decoding", greedy), ("search", search)):
        gain = interval_of(versus)
        said = verdict(gain, f"It helped {name}", f"It harmed {name}")
        said = f"For {name} it is {said}" if said == TOO_CLOSE else said
        text += f"{said}: {scale.change(gain)}. "
    for name, versus in baselines.items():
        gain = interval_of(versus)
        text += f"Against '{name}', its greedy decoding is {verdict(gain)}: {scale.change(gain)}. "
    models = f"The models of round '{used}'" if used else "The first models"
    return Conclusion(
        f"Training up to round '{round}'",
        f"{text}{models} did best on validation, so solve and serve use them.",
    )


def trust(name: str, diagnostics: Row, ends_thinking: bool = False) -> Conclusion:
    """A probe that `ends_thinking` has not learned which answers are right."""
    topic, auroc = f"Verifier '{name}'", diagnostics.get("within_auroc")
    if "within_auroc" not in diagnostics:
        return Conclusion(topic, "An earlier release trained it. Train it again to have it judged.")
    if auroc is None:
        return Conclusion(
            topic,
            "It cannot be judged, because no validation problem has both a right and a wrong "
            "solution on record. Raise rollouts.validation_samples or data.validation_size.",
        )
    low, high = diagnostics.get("within_auroc_interval") or (auroc, auroc)
    if high < 0.5:
        judgement = "Do not trust it, because it does worse than chance."
    elif low <= 0.5:
        judgement = f"Do not trust it yet, because its lead over chance is {TOO_CLOSE}."
    elif ends_thinking:
        judgement = "It tells when the thinking may end, and not whether an answer is right."
    elif auroc < GOOD_AUROC:
        judgement = (
            "It is better than chance but weak, so let it weigh a vote and not decide alone."
        )
    else:
        judgement = "It can be trusted on problems like these."
    interval = f" ({low:.1%} to {high:.1%})" if low < high else ""
    ranked = "On validation it scores a right solution above a wrong one of the same problem"
    if ends_thinking:
        ranked = "On held-out thinking it scores a settled answer above one that still changes"
    return Conclusion(
        topic, f"{judgement} {ranked} {auroc:.1%} of the time{interval}, where chance is 50%."
    )


def untried(rivals: Row) -> list[Conclusion]:
    """Of the candidates that `least_auroc` has kept out."""
    if not rivals:
        return []
    own = min(rivals.values(), key=lambda one: one["least_auroc"])
    why = "Too few validation problems have both a right and a wrong beginning to tell."
    if (auroc := own["sibling_auroc"]) is not None:
        why = f"It prefers the better of two sibling steps {auroc:.0%} of the time, and they need "
        why += f"{own['least_auroc']:.0%}."
    text = (
        f"{' and '.join(map(repr, rivals))} need a verifier that can judge how a solution begins."
    )
    return [Conclusion("Tree searches were not tried", f"{text} {why}")]


def limit(name: str, run: Row, rows: Sequence[Row], passes: Sequence[float]) -> Conclusion:
    """`passes` are the shares of the problems with a right solution among 1, 2, ... samples."""
    topic, failures = f"What limits '{name}' now", run["failures"]
    unfound, unpicked = failures["unsampled"], failures["pruned"] + failures["outvoted"]
    cut = fmean(row["status"] in ("budget", "unfinished") for row in rows)
    if run.get("withheld", 0) > unfound + unpicked:
        text = "Its least_confidence, which withholds more answers than it gets wrong."
        return Conclusion(topic, text)
    if not unfound + unpicked:
        remedy = "Test it on harder ones" if run["method"] == "greedy" else "Try a smaller budget"
        return Conclusion(topic, f"Nothing, as it solves every problem. {remedy}.")
    if cut >= (unfound + unpicked) / 2:
        return Conclusion(
            topic,
            f"The budget. On {cut:.1%} of the problems no solution was finished. "
            "Next, raise budget, max_tokens or depth.",
        )
    shares = (
        f"On {unfound:.1%} of the problems no right solution was sampled, and on {unpicked:.1%} "
        "one was sampled and not chosen."
    )
    if unpicked > unfound:
        remedy = "train it on more problems, or on more rollouts of each"
        remedy = (
            remedy
            if run["settings"].get("verifier") or "tiers" in run
            else "add one to this search"
        )
        return Conclusion(topic, f"The verifier. {shares} Next, {remedy}.")
    half = len(passes) // 2
    if half and (rise := passes[-1] - passes[half - 1]) > STILL_CLIMBING * (1 - passes[-1]):
        return Conclusion(
            topic,
            f"The budget. {shares} Going from {half} to {len(passes)} samples found a right one "
            f"for another {rise:.1%}. Next, sample more.",
        )
    return Conclusion(
        topic,
        f"The policy, which is the model that writes the solutions. {shares} "
        "Next, try a better prompt, a stronger model or more training.",
    )
