"""Fine-tune the base model on worked solutions."""

from branchwise.files import atomic
from branchwise.stages.runtime import StageRun, save_curve, stored_task
from branchwise.tasks.store import load_problems
from branchwise.training.sft import fine_tune
from branchwise.workspace import layout


def main(run: StageRun) -> None:
    params = run.params
    with (
        run.resumable() as scratch,
        atomic(layout.POLICY) as policy,
        atomic(layout.CHECKPOINTS) as checkpoints,
    ):
        problems, practice = load_problems(layout.TRAIN), load_problems(layout.PRACTICE)
        task, seed = stored_task()["task"], params.seed
        curve = fine_tune(
            layout.BASE, problems, practice, task, params.sft, seed, policy, checkpoints, scratch
        )
    save_curve("sft", curve)
