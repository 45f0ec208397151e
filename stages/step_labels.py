"""Make or import an entry of `step_labels`, for a process reward model."""

from branchwise.stages import run

if __name__ == "__main__":
    run("step_labels")
