"""The geometry of the report's charts, which its template draws as SVG."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from branchwise.files import Row
from branchwise.reports.results import score

LEFT, RIGHT, TOP, BOTTOM = 48, 470, 14, 280  # the plotting area, in a 560 × 320 picture
LABEL_HEIGHT = 12


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""
    low: float | None = None
    high: float | None = None


def frontier(points: Sequence[Point]) -> list[Point]:
    """The points that no cheaper or equally cheap one beats."""
    best: list[Point] = []
    for point in sorted(points, key=lambda point: (point.x, -point.y)):
        if not best or point.y > best[-1].y:
            best.append(point)
    return best


def against_cost(metrics: Mapping[str, Row], cost: str, x_title: str, y_title: str) -> Row:
    points = [
        Point(max(run[cost], 0.01), score(run), name, score(run, "_low"), score(run, "_high"))
        for name, run in metrics.items()
    ]
    return chart(x_title, y_title, {"best frontier": frontier(points)}, points, logarithmic=True)


def chart(
    x_title: str,
    y_title: str,
    lines: Mapping[str, Sequence[Point]],
    dots: Sequence[Point] = (),
    logarithmic: bool = False,
) -> Row:
    points = [*dots, *(point for line in lines.values() for point in line)]
    xs, ys = (
        [p.x for p in points],
        [y for p in points for y in (p.y, p.low, p.high) if y is not None],
    )
    x_ticks, y_ticks = _log_ticks(xs) if logarithmic else _ticks(xs), _ticks(ys)
    x = _scale(x_ticks, LEFT, RIGHT, math.log if logarithmic else float)
    y = _scale(y_ticks, BOTTOM, TOP, float)
    drawn: list[Row] = []
    for dot in sorted(dots, key=lambda dot: -dot.y):
        label_y = y(dot.y)  # moved down past any label that it would cover
        for other in sorted(drawn, key=lambda other: other["label_y"]):
            if abs(other["x"] - x(dot.x)) < 100 and abs(other["label_y"] - label_y) < LABEL_HEIGHT:
                label_y = other["label_y"] + LABEL_HEIGHT
        ends = [y(end) for end in (dot.low, dot.high) if end is not None]
        drawn.append({"x": x(dot.x), "y": y(dot.y), "ends": ends, "label_y": label_y, "of": dot})
    return {
        "x_title": x_title,
        "y_title": y_title,
        "area": {"left": LEFT, "right": RIGHT, "top": TOP, "bottom": BOTTOM},
        "x_ticks": [(x(tick), f"{tick:g}") for tick in x_ticks],
        "y_ticks": [(y(tick), f"{tick:g}") for tick in y_ticks],
        "lines": {name: [(x(p.x), y(p.y)) for p in line] for name, line in lines.items()},
        "dots": drawn,
    }


def _ticks(values: Sequence[float]) -> list[float]:
    span = max(values) - min(values) or 1
    unit = 10 ** math.floor(math.log10(span / 4))
    step = next(unit * size for size in (1, 2, 5, 10) if span / (unit * size) <= 6)
    if all(isinstance(value, int) for value in values):
        step = max(step, 1)
    first = math.floor(min(values) / step)
    return [step * n for n in range(first, max(math.ceil(max(values) / step), first + 1) + 1)]


def _log_ticks(values: Sequence[float]) -> list[float]:
    ticks = [size * 10.0**power for power in range(-2, 10) for size in (1, 3)]
    first = max(tick for tick in ticks if tick <= min(values))
    last = min(tick for tick in ticks if tick > max(values))
    return [tick for tick in ticks if first <= tick <= last]


def _scale(
    ticks: Sequence[float], start: float, end: float, warp: Callable[[float], float]
) -> Callable[[float], float]:
    low, high = warp(ticks[0]), warp(ticks[-1])
    return lambda value: round(start + (end - start) * (warp(value) - low) / (high - low), 1)
