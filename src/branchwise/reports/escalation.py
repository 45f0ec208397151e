"""What goals and escalation have given: the tiers, the curve, and the gain over chance."""

from collections.abc import Sequence

from branchwise.files import Row
from branchwise.reports.charts import Chart, Point
from branchwise.reports.conclusions import Conclusion, Scale, interval_of, verdict
from branchwise.reports.metrics import MEASURES, by_question, difference
from branchwise.reports.statistics import with_interval
from branchwise.reports.tables import TOKENS, Named, Table
from branchwise.reports.thresholds import cost_of, told


def versus_random(run: Row, rows: Sequence[Row], ends: Sequence[tuple[Row, Sequence[Row]]]) -> Row:
    """Against giving each problem at random to the first tier or to the last, at the same cost.

    `ends` has the figures and the rows of those two. Tokens are the cost only on one model.
    """
    (cheap, cheap_rows), (costly, costly_rows) = ends
    units = ["cost", *["operations"] * (cheap["policy"] != costly["policy"]), "tokens"]
    unit = next(unit for unit in units if all(one.get(unit) for one in (run, cheap, costly)))
    span = costly[unit] - cheap[unit]
    share = min(max((run[unit] - cheap[unit]) / span, 0), 1) if span > 0 else 1
    first, last = (by_question(own, MEASURES["accuracy"]) for own in (cheap_rows, costly_rows))
    mixed = {q: (1 - share) * first[q] + share * last[q] for q in first.keys() & last.keys()}
    chance = [{"question": q, "correct": own} for q, own in mixed.items()]
    gain = difference(rows, chance, lambda row: float(row["correct"]))
    return with_interval("accuracy", gain) | {"share": share, "unit": unit}


def conclusions(metrics: Named) -> list[Conclusion]:
    found = []
    for name, run in metrics.items():
        sentences = [told(run["goal"])] if "goal" in run else []
        if gain := run.get("versus_random"):
            sentences.append(
                "Against choosing the first or the last tier at random, at the same cost, it is "
                f"{verdict(interval_of(gain))}: {Scale().change(interval_of(gain))}."
            )
        if run.get("withheld"):
            right = run["accuracy_of_given"]
            rest = "" if right is None else f", and {right:.1%} of those that it gives are right"
            sentences.append(f"It withholds {run['withheld']:.1%} of its answers{rest}.")
        if sentences:
            found.append(Conclusion(f"Where '{name}' stops", " ".join(sentences)))
    return found


def tier_table(metrics: Named) -> Table:
    rows = [["run", "tier", "asked %", "answered %", "right of those %", TOKENS]]
    for name, run in metrics.items():
        for tier, own in run.get("tiers", {}).items():
            shares = (own[key] for key in ("asked", "answered", "accuracy"))
            cells = ["" if share is None else f"{100 * share:.1f}" for share in shares]
            rows.append([name, tier, *cells, f"{own['tokens']:.0f}"])
    return rows


def effort_table(metrics: Named) -> Table:
    rows = [["run", "reasoning effort", "on validation", "cost per problem"]]
    for name, run in metrics.items():
        curve = run.get("goal", {}).get("curve", ())
        points = {
            effort: next(point for point in curve if own.items() <= point.items())
            for effort, own in (run["settings"].get("efforts", {}) if curve else {}).items()
        }
        for effort, point in points.items():
            cost = cost_of(point["cost"], run["goal"]["unit"])
            rows.append([name, effort, f"{point['accuracy']:.3f}", cost])
    return rows


def goal_charts(metrics: Named) -> list[Chart]:
    charts = []
    for name, goal in ((name, run["goal"]) for name, run in metrics.items() if "goal" in run):
        points = [Point(one["cost"], 100 * one["accuracy"]) for one in goal["curve"]]
        picked = points[goal["picked"]]._replace(label="picked")
        cost = "sampled tokens" if goal["unit"] == "tokens" else "price"
        charts.append(Chart(f"{cost} per problem", "accuracy %", {name: sorted(points)}, [picked]))
    return charts
