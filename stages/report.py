"""Gather all runs and diagnostics into metrics, tables and plots."""

from branchwise.pipeline.stage import stage
from branchwise.files import atomic, read_versioned, write_json
from branchwise.pipeline import layout
from branchwise.reports.results import collect_metrics, plot_data, report_page, results_table

with stage() as params:
    metrics = collect_metrics(layout.RUNS, {n: params.run(n).versus for n in params.searches})
    diagnostics = {
        name: read_versioned(layout.DIAGNOSTICS / f"verifier-{name}.json", 1)
        for name in [*params.verifiers, *params.heads]
    }
    embedders = {
        name: read_versioned(layout.DIAGNOSTICS / f"embedder-{name}.json", 1)
        for name in params.embedders
    }
    write_json(layout.METRICS, metrics)
    with atomic(layout.RESULTS) as page:
        page.write_text(report_page(metrics, diagnostics, embedders), encoding="utf-8")
    with atomic(layout.PLOTS) as folder:
        for name, points in plot_data(metrics, diagnostics).items():
            write_json(folder / f"{name}.json", points)
    print(results_table(metrics))
