"""Run the gate on each new folder in checkpoints/. `branchwise flows` deploys this flow."""

from branchwise.flows import run

if __name__ == "__main__":
    run("evaluate")
