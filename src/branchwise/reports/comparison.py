"""Two sets of results on the same problems, and whether the new one is a regression."""

from collections.abc import Callable, Sequence
from pathlib import Path
from statistics import fmean

from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.reports.metrics import MEASURES, by_question, difference, showing_in
from branchwise.reports.statistics import wilson_interval
from branchwise.reports.tables import markdown
from branchwise.tasks.records import read_table


def read_results(path: Path) -> list[Row]:
    rows = []
    for place, cells, _ in read_table(path, ["question", "correct"]):
        match cells:
            case {"question": str(), "tokens": {"sampled": int()}} if cells.get(
                "ungraded"
            ) or isinstance(cells.get("reward", cells.get("correct")), int | float):
                rows.append(cells)
            case _:
                raise InputError(f"{place}: expected a row of `solve` on a problem with an answer")
    if not rows:
        raise InputError(f"{path}: no rows found")
    return rows


def compare(
    old: Sequence[Row],
    new: Sequence[Row],
    accuracy_margin: float,
    token_margin: float,
    least_problems: int = 0,
) -> tuple[str, bool]:
    """Markdown, and whether the new results pass."""
    if odd := {row["question"] for row in old} ^ {row["question"] for row in new}:
        raise InputError(f"only one side has {len(odd)} of the problems, such as {min(odd)!r:.80}")
    if len(rewarded := {"reward" in row for row in [*old, *new]}) > 1:
        raise InputError("some rows have a reward, and others do not")
    quality, scale = ("reward", 1) if rewarded.pop() else ("accuracy", 100)

    shared = by_question(old, bool).keys() & by_question(new, bool).keys()
    old, new = ([row for row in rows if row["question"] in shared] for rows in (old, new))
    problems = len(shared)

    def tokens(row: Row) -> float:
        return float(row["tokens"]["sampled"])

    def mean(rows: Sequence[Row], measure: Callable[[Row], float]) -> float:
        return fmean(by_question(rows, measure).values())

    checks = [  # what, how it is measured, its unit, and the change allowed in the bad direction
        (quality + " %" * (scale > 1), MEASURES[quality], scale, -1, accuracy_margin),
        ("sampled tokens", tokens, 1, 1, token_margin * mean(old, tokens)),
    ]
    table = [["", "old", "new", "difference", "95% interval", "allowed", "verdict"]]
    for name, measure, unit, worse, margin in checks:
        change, low, high = difference(new, old, measure)
        if scale > 1 and unit > 1 and low == high:  # no bootstrap can show what it never saw
            unseen = wilson_interval(0, problems)[1]
            low, high = max(low - unseen, -1), min(high + unseen, 1)
        means = (f"{unit * mean(rows, measure):.2f}" for rows in (old, new))
        changes = f"{unit * change:+.2f}", f"{unit * low:+.2f} to {unit * high:+.2f}"
        verdict = "regression" if worse * change > margin + 1e-9 else "ok"
        table.append([name, *means, *changes, f"{unit * worse * margin:+.2f}", verdict])
    passed = all(row[-1] == "ok" for row in table[1:])
    verdict = f"**{'Passed' if passed else 'Failed'}** on {problems} problems."
    if passed and problems < least_problems:
        verdict = f"**Too few to tell**: {problems} problems, and the gate needs {least_problems}."
        passed = False
    elif (
        passed and least_problems and scale > 1 and not any(row["correct"] for row in [*old, *new])
    ):
        verdict, passed = f"**Too few to tell**: neither solves any of {problems} problems.", False
    return f"{verdict}\n\n{markdown(table)}", passed


def clear_gain(old: Sequence[Row], new: Sequence[Row], token_margin: float) -> str | None:
    """What the new results are clearly better at, if anything."""
    before, after = showing_in(old), showing_in(new)
    if after.clearly_beats(before):
        return "better"
    is_cheaper = after.tokens < (1 - token_margin) * before.tokens
    return "cheaper" if is_cheaper and after.score >= before.score else None
