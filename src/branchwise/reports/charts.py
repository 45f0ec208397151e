"""The report's charts, drawn by Matplotlib as SVG whose text stays text."""

import io
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

# A page swaps these for its own, which follow the reader's light or dark theme.
COLOURS = {
    "ink": "#1c2330",
    "faint": "#5d6778",
    "rule": "#d9dee7",
    "paper": "#ffffff",
    "accent": "#1f5fd0",
    "good": "#14753c",
    "warm": "#a86a00",
    "violet": "#9254c8",
    "bad": "#b8322a",
}
_LINES = ("accent", "warm", "good", "violet", "bad", "faint")
_DASHES = ("-", "--", "-.", ":", "-", ":")
INCHES_A_LABEL = 0.24


class Point(NamedTuple):
    x: float
    y: float
    label: str = ""
    low: float | None = None
    high: float | None = None


class Chart(NamedTuple):
    x_title: str
    y_title: str
    lines: Mapping[str, Sequence[Point]]
    dots: Sequence[Point] = ()
    logarithmic: bool = False

    def svg(self) -> str:
        import matplotlib
        from matplotlib.figure import Figure

        ink, faint, rule = (COLOURS[name] for name in ("ink", "faint", "rule"))
        style: dict[Any, Any] = {
            **{"svg.fonttype": "none", "svg.hashsalt": "branchwise", "text.parse_math": False},
            **{"font.size": 10, "text.color": ink, "axes.labelcolor": ink, "axes.edgecolor": rule},
            **{"xtick.color": faint, "ytick.color": faint, "grid.color": rule, "axes.grid": True},
            **{"axes.spines.top": False, "axes.spines.right": False, "axes.axisbelow": True},
        }
        with matplotlib.rc_context(style):
            height = max(3.6, INCHES_A_LABEL * len(self.dots))
            figure, text = Figure(figsize=(5.4, height)), io.StringIO()
            self._draw(figure.subplots())
            nothing = dict.fromkeys(["Date", "Creator", "Format", "Type"])
            figure.savefig(text, format="svg", bbox_inches="tight", metadata=nothing)
        return text.getvalue()[text.getvalue().index("<svg") :]

    def _draw(self, axes: Any) -> None:
        from matplotlib import ticker

        for number, (name, line) in enumerate(self.lines.items()):
            colour, dashes = COLOURS[_LINES[number % len(_LINES)]], _DASHES[number % len(_DASHES)]
            xs, ys = [point.x for point in line], [point.y for point in line]
            axes.plot(xs, ys, dashes, marker="." * (len(line) < 20), color=colour, label=name)
        self._draw_dots(axes)
        axes.set(xlabel=self.x_title, ylabel=self.y_title)
        if self.logarithmic:
            axes.set_xscale("log")
            axes.xaxis.set_major_locator(ticker.LogLocator(subs=(1, 2, 5)))
            axes.xaxis.set_major_formatter(ticker.StrMethodFormatter("{x:,g}"))
            axes.xaxis.set_minor_locator(ticker.NullLocator())
        elif all(isinstance(point.x, int) for line in self.lines.values() for point in line):
            axes.xaxis.set_major_locator(ticker.MaxNLocator(integer=True))
        if self.lines:
            axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=2, frameon=False)

    def _draw_dots(self, axes: Any) -> None:
        """Labels stand in the margin, each tied to its dot, so that none is taken for another's."""
        tie: dict[str, Any] = {"arrowstyle": "-", "color": COLOURS["faint"], "relpos": (0, 0.5)}
        tie |= {"linewidth": 0.6, "linestyle": (0, (1, 3))}  # dotted, so as not to look like data
        for rank, dot in enumerate(sorted(self.dots, key=lambda dot: (dot.y, dot.x))):
            if dot.low is not None and dot.high is not None:
                axes.vlines(dot.x, dot.low, dot.high, color=COLOURS["faint"], linewidth=1)
            axes.plot(dot.x, dot.y, "o", color=COLOURS["ink"], markersize=5, zorder=3)
            place = 1.04, (rank + 0.5) / len(self.dots)
            axes.annotate(
                dot.label, (dot.x, dot.y), place, "data", "axes fraction", tie, va="center"
            )
