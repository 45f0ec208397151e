"""Add rounds until one gains nothing on validation. `branchwise flows` deploys this flow."""

from branchwise.flows import run

if __name__ == "__main__":
    run("iterate")
