"""Check the problems, the rollouts and labels, or a set of pairs, before any training on them."""

from branchwise.stages import run

if __name__ == "__main__":
    run("validate")
