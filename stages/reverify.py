"""Train every verifier and head again, for a round's policy."""

from branchwise.stages import run

if __name__ == "__main__":
    run("reverify")
