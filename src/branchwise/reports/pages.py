"""Self-contained HTML pages. Everything put into one is escaped."""

from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from branchwise.files import write_text

_TEMPLATES = Environment(
    loader=PackageLoader("branchwise.reports"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
)


def write_page(path: Path, template: str, **content: Any) -> None:
    write_text(path, _TEMPLATES.get_template(template).render(content))
