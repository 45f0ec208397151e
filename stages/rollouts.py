"""Sample solutions of training problems from every checkpoint, and of validation from the last."""

import itertools

from branchwise.pipeline.stage import resumable, stage
from branchwise.files import write_table
from branchwise.labelling.rollouts import sample_rollouts
from branchwise.pipeline import layout
from branchwise.tasks.store import load_problems

with stage(sharded=True) as params:
    settings, seed = params.rollouts, params.seed
    policies = [
        *sorted(layout.CHECKPOINTS.glob("[0-9]*"), key=lambda p: int(p.name)),
        layout.POLICY,
    ]
    train, validation = load_problems(layout.TRAIN), load_problems(layout.VALIDATION)
    inputs = *policies, layout.TRAIN, layout.VALIDATION, settings, seed
    with resumable("rollouts", *inputs) as scratch:
        rows = itertools.chain(
            sample_rollouts(policies, train, "train", settings, seed, scratch),
            sample_rollouts(policies[-1:], validation, "validation", settings, seed, scratch),
        )
        write_table(layout.ROLLOUTS, rows)
