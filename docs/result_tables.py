"""Rewrites the tables of docs/results.md from examples/results.

A table follows a comment that names its file, and then a run and its label for each row.
"""

import json
import re
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("results.md")
RESULTS = Path(__file__).parents[1] / "examples/results"
_TABLE = re.compile(r"(<!-- table of (\S+)\n(.*?)\n-->\n)(?:\n(?:\|[^\n]*\n)+)?", re.DOTALL)


def page() -> str:
    return _TABLE.sub(lambda found: f"{found[1]}\n{_table(found[2], found[3])}", PAGE.read_text())


def _table(file: str, rows: str) -> str:
    runs = json.loads((RESULTS / file).read_text())
    labels = dict(line.split(": ", 1) for line in rows.splitlines())
    lines = [["Run", "Solved %", "Difference", "From", "Tokens"], ["---"] * 5]
    for name, label in labels.items():
        run, versus = runs[name], runs[name].get("versus", {})
        other = labels.get(versus.get("run"), "").strip("*† ")
        difference = _interval(versus, "+") if other else ""
        lines.append([label, _interval(run, ""), difference, other, f"{run['tokens']:.0f}"])
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def _interval(figures: dict[str, Any], sign: str) -> str:
    ends = (f"{100 * figures[f'accuracy{end}']:{sign}.1f}" for end in ("", "_low", "_high"))
    return "{} ({} to {})".format(*ends)


if __name__ == "__main__":
    PAGE.write_text(page())
