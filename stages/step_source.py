"""Pin the file that an entry of `step_labels` imports, so that the others need no raw data."""

from branchwise.stages import run

if __name__ == "__main__":
    run("step_source")
