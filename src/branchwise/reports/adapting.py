"""What adapting a model to a task has given: rung by rung, and beside what needs no skill."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from branchwise.files import Row
from branchwise.reports.conclusions import Conclusion, Scale, command_for, interval_of, verdict
from branchwise.reports.metrics import is_graded
from branchwise.reports.options import is_single, kind_of, rule_of
from branchwise.reports.tables import Table, change_of
from branchwise.tasks.problem import Problem

UNTOUCHED = "untouched"  # the run of the model as it came
NO_TIME = "there was no time for it"
LEARNED = {
    "solutions": "the file's worked solutions",
    "replies": "the file's golds",
    "answers": "bare answers",
    "search": "what search found",
}


def commonest_answer(train: Sequence[Problem], held_out: Sequence[Problem]) -> Row | None:
    """The training problems' commonest gold, and the share of the others that have it.

    `most` is the share that their own commonest gold has.
    """
    golds = Counter(problem.gold.casefold() for problem in train if problem.gold)
    others = [problem.gold.casefold() for problem in held_out if problem.gold]
    if not (golds and others):
        return None
    ((gold, _),) = golds.most_common(1)
    most = max(Counter(others).values()) / len(others)
    return {"answer": gold, "accuracy": others.count(gold) / len(others), "most": most}


def gain_from_format(new: Sequence[Row], old: Sequence[Row]) -> float:
    """The share of the problems that are right now, and had no readable answer before."""
    unread = {row["question"] for row in old if is_graded(row) and row["answer"] is None}
    graded = [row for row in new if is_graded(row)]
    return sum(row["correct"] and row["question"] in unread for row in graded) / len(graded)


def _described(run: Row) -> str:
    rule, kind = rule_of(run), kind_of(run)
    if rule == "greedy" or is_single(run) or "tiers" in run:
        return kind
    if rule == "search":
        return f"the {kind}"
    count = run["settings"].get("n")
    return f"{'the' if rule == 'best' else 'a'} {kind}" + (f" of {count}" if count else "")


def recommendation(name: str, run: Row, rungs: Mapping[str, Row], problems: Path) -> Conclusion:
    rule, kept = rule_of(run), [name for name, rung in rungs.items() if rung["kept"]]
    model = f"the model of the rung '{kept[-1]}'" if kept else "the untouched model"
    model = f"the models of round '{name.partition('/')[0]}'" if "/" in name else model
    text = f"solve and serve use the search '{name}', which is {_described(run)} "
    text += f"with {model}. It {Scale().level(run['accuracy'])} with {run['tokens']:,.0f} tokens."
    if "tiers" in run:
        text += " A problem goes on to the next of those searches only if its answer is unsure."
    if (gain := run.get("versus_untouched")) and (kept or rule != "greedy" or "/" in name):
        text += f" Against the untouched model's greedy decoding it is {verdict(interval_of(gain))}"
        text += f": {Scale().change(interval_of(gain))}."
    if rule == "greedy" and (others := {*run.get("choices", ())} - {run.get("chosen")}):
        choices, own = run["choices"], run["validation"]
        best = max(sorted(others), key=lambda rival: choices[rival]["score"])
        text += f" No search was clearly better on the {own['problems']} validation problems: "
        text += (
            f"the best, '{best}', solved {choices[best]['score']:.1%} against {own['score']:.1%}."
        )
    return Conclusion("What to use", text, command_for(name, problems))


def training(rungs: Mapping[str, Row]) -> Conclusion:
    def told(names: Sequence[str]) -> list[str]:
        return [f"'{n}' learned {LEARNED[rungs[n]['learned']]}: {rungs[n]['why']}." for n in names]

    skipped = defaultdict(list)
    for name in (name for name, rung in rungs.items() if not rung.get("steps")):
        skipped[rungs[name]["why"]].append(f"'{name}'")
    advice = []
    if late := skipped.pop(NO_TIME, None):
        advice.append(f"There was no time for {', '.join(late)}.")
        advice.append("To train for longer, run it in a new folder with a larger --hours.")
    if kept := [name for name, rung in rungs.items() if rung["kept"]]:
        topic = f"Training kept {len(kept)} of {len(rungs)} rungs"
        return Conclusion(topic, " ".join(told(kept) + advice))
    sentences = told([name for name, rung in rungs.items() if rung.get("steps")])
    for why, names in skipped.items():
        sentences.append(f"{', '.join(names)} {'were' if names[1:] else 'was'} skipped: {why}.")
    return Conclusion("No training clearly helped", " ".join(sentences + advice))


def without_skill(run: Row) -> list[Conclusion]:
    sentences = []
    if commonest := run.get("commonest_answer"):
        answer, share = commonest["answer"], commonest["accuracy"]
        sentences.append(
            f"Always answering {answer!r:.60} solves {share:.1%}. That is the commonest answer in "
            "training."
        )
        if commonest["most"] > share:
            sentences.append(f"The luckiest constant answer would solve {commonest['most']:.1%}.")
    if (gain := run.get("versus_untouched")) and gain["accuracy"] > 0 and gain["unread"]:
        most = min(gain["unread"], gain["accuracy"])  # as the gain is net of losses
        sentences.append(
            f"Up to {100 * most:.1f} points of the gain may be only a readable format, "
            "as the untouched model gave no answer that could be read on those problems."
        )
    return [Conclusion("For comparison", " ".join(sentences))] if sentences else []


def rung_table(rungs: Mapping[str, Row], metrics: Mapping[str, Row], main: str) -> Table:
    header = ["rung", "learned from", "on validation", "kept", "accuracy %", "added"]
    rows = [[*header, "examples", "seconds in all"]]

    def tested(run: Row | None, versus: str = "versus") -> list[str]:
        accuracy = f"{100 * run['accuracy']:.1f}" if run else ""
        return [accuracy, change_of(run[versus]) if run and versus in run else ""]

    def validated(run: Row) -> str:
        return f"{run['validation']['score']:.3f}" if "validation" in run else ""

    if not rungs:
        return rows
    if first := metrics.get(UNTOUCHED):
        rows.append([UNTOUCHED, "", validated(first), "", *tested(first, ""), "", ""])
    for name, rung in rungs.items():
        if not rung.get("steps"):
            rows.append([name, f"skipped: {rung['why']}", *[""] * 5, f"{rung['took']:.0f}"])
            continue
        kept, run = "yes" if rung["kept"] else "no", metrics.get(f"{name}/greedy")
        cost = f"{rung['examples']:,}", f"{rung['took']:.0f}"
        rows.append([name, LEARNED[rung["learned"]], validated(rung), kept, *tested(run), *cost])
    last = metrics[main]
    rows.append(
        [f"the search '{main}'", "", validated(last), "", *tested(last, "versus_greedy"), "", ""]
    )
    return rows
