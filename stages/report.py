"""Gather all runs and diagnostics into metrics, tables, plots and a page."""

from branchwise.stages import run

if __name__ == "__main__":
    run("report")
