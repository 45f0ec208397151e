"""Gather all runs and diagnostics into metrics, tables, plots and a page."""

from branchwise.pipeline.stage import stage
from branchwise.files import write_json, write_text
from branchwise.pipeline import layout
from branchwise.pipeline.reporting import Report
from branchwise.pipeline.tracking import track
from branchwise.reports import tables

with stage() as params:
    report = Report(params)
    write_json(layout.METRICS, report.metrics)
    write_text(layout.RESULTS, report.markdown())
    report.write_page(layout.PAGE)
    report.write_tables(layout.TABLES)
    report.write_plots(layout.PLOTS)
    print(tables.markdown(tables.results(report.metrics)))
    track(params)
