"""Train an entry of `verifiers`, or fit an entry of `heads` on one, and diagnose the result."""

from branchwise.stages import run

if __name__ == "__main__":
    run("verifier")
