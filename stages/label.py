"""Grade every rollout, or score it with the reward model."""

from branchwise.pipeline.stage import resumable, stage
from branchwise.files import load_table, write_table
from branchwise.labelling.outcomes import Outcomes
from branchwise.pipeline import layout
from branchwise.tasks.registry import load_task
from branchwise.tasks.store import load_problems

with stage(sharded=True) as params:
    problems = load_problems(layout.TRAIN) + load_problems(layout.VALIDATION)
    outcomes = Outcomes(load_task(params.task), params.reward_in(), problems)
    inputs = layout.ROLLOUTS, layout.PROBLEMS, layout.REWARDS, layout.PLUGINS
    with resumable("label", *inputs, params.task, params.reward) as scratch:
        write_table(layout.LABELS, outcomes.labelled(load_table(layout.ROLLOUTS), scratch))
