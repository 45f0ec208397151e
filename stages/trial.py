"""Try the model on a few training problems, and write the grader and prompt into params.yaml."""

from branchwise.stages import run

if __name__ == "__main__":
    run("trial")
