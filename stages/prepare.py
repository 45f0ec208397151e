"""Split the problems, and write all that training needs to know of the task."""

from branchwise.stages import run

if __name__ == "__main__":
    run("prepare")
