"""Fine-tune the base model on worked solutions."""

from branchwise.stages import run

if __name__ == "__main__":
    run("sft")
