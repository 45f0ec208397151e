"""Read one of the user's problem files."""

from branchwise.stages import run

if __name__ == "__main__":
    run("read")
