"""Learn from the log, and promote a better bundle. `branchwise flows` deploys this flow."""

from branchwise.flows import run

if __name__ == "__main__":
    run("retrain")
