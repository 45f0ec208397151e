"""Mine and label an entry of `pairs`."""

from branchwise.stages import run

if __name__ == "__main__":
    run("pairs")
