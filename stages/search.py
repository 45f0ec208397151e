"""Evaluate an entry of `searches`, or the models of a round or of a baseline."""

from branchwise.stages import run

if __name__ == "__main__":
    run("search")
