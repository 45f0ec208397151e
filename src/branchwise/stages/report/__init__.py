"""Gather all runs and diagnostics into metrics, tables, plots and a page."""

from branchwise.files import write_json, write_text
from branchwise.stages.report.sections import Report
from branchwise.stages.report.tracking import track
from branchwise.stages.runtime import StageRun
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    report = Report(params)
    write_json(layout.METRICS, report.metrics)
    write_text(layout.RESULTS, report.markdown())
    report.write_page(layout.PAGE)
    report.write_tables(layout.TABLES)
    report.write_plots(layout.PLOTS)
    if report.versions:
        report.versions.save()
    print(report.summary())
    track(params)
