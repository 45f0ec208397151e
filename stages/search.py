"""Evaluate an entry of `searches`, or the models of a round or of a baseline."""

from branchwise.pipeline.stage import entry_name, stage
from branchwise.pipeline.evaluating import evaluate
from branchwise.pipeline.evaluations import evaluations

with stage(sharded=True) as params:
    plan = evaluations(params)
    evaluate(params, {name: plan[name] for name in plan if name.split("/")[0] == entry_name()})
