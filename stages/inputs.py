"""Note what DVC cannot see for itself: each stage's code, outside models and libraries."""

from branchwise.stages import run

if __name__ == "__main__":
    run("inputs")
