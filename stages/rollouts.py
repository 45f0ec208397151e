"""Sample solutions of training problems from every checkpoint, and of validation from the last."""

from branchwise.stages import run

if __name__ == "__main__":
    run("rollouts")
