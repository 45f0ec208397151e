"""Train an entry of `baselines`: rejection sampling, PPO or GRPO."""

from branchwise.stages import run

if __name__ == "__main__":
    run("baseline")
