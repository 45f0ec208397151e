"""Grade every rollout, or score it with the reward model."""

from branchwise.stages import run

if __name__ == "__main__":
    run("label")
