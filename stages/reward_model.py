"""Train an entry of `reward_models` on preference pairs."""

from branchwise.stages import run

if __name__ == "__main__":
    run("reward_model")
