"""The stages of the pipeline. Each module has a `main`, and `run` is the way into all of them."""


def run(name: str) -> None:
    """Run a built-in stage or your own `module:function`, and exit if it fails.

    The entry of its `foreach`, if it has one, is the command's first argument.
    """
    from branchwise.stages.launch import launch

    launch(name)
