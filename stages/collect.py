"""Search the training problems with the last round's models, and add what is found to its data."""

from branchwise.stages import run

if __name__ == "__main__":
    run("collect")
