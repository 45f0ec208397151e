"""Train a round's policy on the original solutions, and on those that all rounds so far found."""

from branchwise.pipeline.stage import entry_name, resumable, save_work, stage
from branchwise.files import load_table
from branchwise.pipeline import layout
from branchwise.pipeline.distilling import distil

with stage(trains=True) as params:
    name = entry_name()
    home = params.home(name)
    inputs = layout.BASE, layout.TRAIN, layout.PRACTICE, layout.TASK, home.labels, params.seed
    with resumable(f"distil-{name}", *inputs, params.sft, params.iteration.distil) as scratch:
        found = (row for row in load_table(home.labels) if row["round"])
        figures = distil(params, found, home.policy, scratch)
    save_work(layout.ROUND_REPORTS / name / "distil.json", figures)
