"""Read the file of `rollouts.file`, so that the rollouts need no raw data. Most name none."""

from branchwise.stages import run

if __name__ == "__main__":
    run("samples")
