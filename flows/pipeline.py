"""Bring all stages up to date, side by side. `branchwise flows` deploys this flow."""

from branchwise.flows import run

if __name__ == "__main__":
    run("pipeline")
