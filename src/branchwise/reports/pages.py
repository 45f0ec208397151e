"""Self-contained HTML pages. Everything put into one is escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from branchwise.files import write_text
from branchwise.reports.charts import COLOURS, Chart


def _drawn(chart: Chart) -> Markup:
    """In the page's own colours. Matplotlib has escaped its text."""
    svg = chart.svg()
    for name, colour in COLOURS.items():
        svg = svg.replace(f": {colour}", f": var(--{name})")
    return Markup(svg)


_TEMPLATES = Environment(
    loader=PackageLoader("branchwise.reports", "templates"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)
_TEMPLATES.filters["drawn"] = _drawn


def write_page(path: Path, template: str, **content: Any) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(content))
