"""Grade every rollout."""

from branchwise.pipeline.stage import stage
from branchwise.files import load_table, write_table
from branchwise.labelling.outcomes import label_outcomes
from branchwise.pipeline import layout
from branchwise.tasks.registry import load_task
from branchwise.tasks.store import load_problems

with stage() as params:
    problems = load_problems(layout.TRAIN) + load_problems(layout.VALIDATION)
    rows = label_outcomes(load_table(layout.ROLLOUTS), problems, load_task(params.task))
    write_table(layout.LABELS, rows)
