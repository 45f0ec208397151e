"""`branchwise report` and `branchwise view`."""

from pathlib import Path

from branchwise.cli import options
from branchwise.progress import notice
from branchwise.reports import tables
from branchwise.reports.runs import TREES
from branchwise.reports.viewer import write_viewer
from branchwise.stages.report.sections import Report
from branchwise.workspace import layout
from branchwise.workspace.run_plan import evaluations


def run_report(output: Path | None) -> None:
    root, params = options.required_workspace()
    options.check_outputs(None, output)
    report = Report(params, root)
    report.write_page(page := output or root / layout.PAGE)
    if not output:
        report.write_tables(root / layout.TABLES)
    print(report.summary(), tables.markdown(tables.results(report.metrics)), sep="\n\n", end="")
    notice(f"The whole report is {page}")


def run_view(source: str | None, output: Path, limit: int, wrong: bool) -> None:
    path = Path(source or "")
    if not (source and path.exists()) and (workspace := options.workspace_for(None)):
        run = evaluations(workspace.params).get(source or workspace.params.recommended)
        path = workspace.root / run.folder if run else path
    path = path / TREES if path.is_dir() else path
    options.check_outputs(path, output)
    count = write_viewer(path, output, limit, wrong)
    more = "; --limit takes more" * (count == limit)
    print(f"{output} shows {count} tree{'s' * (count != 1)}{more}")
