"""Sample a split's problems once, for all the searches that can replay those samples."""

from branchwise.stages import run

if __name__ == "__main__":
    run("pool")
