"""Train a round's policy on the original solutions, and on those that all rounds so far found."""

from branchwise.stages import run

if __name__ == "__main__":
    run("distil")
