"""Train the model a little further, and keep the result if validation supports it."""

from branchwise.stages import run

if __name__ == "__main__":
    run("rung")
