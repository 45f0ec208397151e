"""Fine-tune the base model on worked solutions."""

from branchwise.pipeline.stage import resumable, save_curve, stage, stored_task
from branchwise.files import atomic
from branchwise.pipeline import layout
from branchwise.tasks.store import load_problems
from branchwise.training.sft import fine_tune

with stage(trains=True) as params:
    inputs = layout.BASE, layout.TRAIN, layout.PRACTICE, params.sft, params.seed
    with (
        resumable("sft", layout.TASK, *inputs) as scratch,
        atomic(layout.POLICY) as policy,
        atomic(layout.CHECKPOINTS) as checkpoints,
    ):
        problems, practice = load_problems(layout.TRAIN), load_problems(layout.PRACTICE)
        task, seed = stored_task()["task"], params.seed
        curve = fine_tune(
            layout.BASE, problems, practice, task, params.sft, seed, policy, checkpoints, scratch
        )
    save_curve("sft", curve)
