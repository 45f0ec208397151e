"""Copy the pretrained model, or train one from nothing."""

from branchwise.stages import run

if __name__ == "__main__":
    run("base")
