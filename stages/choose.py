"""Try an entry of `searches` on validation."""

from branchwise.stages import run

if __name__ == "__main__":
    run("choose")
