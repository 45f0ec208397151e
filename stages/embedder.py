"""Train an entry of `embedders`."""

from branchwise.stages import run

if __name__ == "__main__":
    run("embedder")
