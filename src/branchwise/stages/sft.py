"""Fine-tune the base model, or the last rung that was kept, on worked solutions."""

from branchwise.files import atomic
from branchwise.stages.runtime import StageRun, save_curve, task_of
from branchwise.tasks.store import load_problems
from branchwise.training.sft import fine_tune
from branchwise.workspace import layout
from branchwise.workspace.rungs import last_kept, policy_of, records


def main(run: StageRun) -> None:
    params = run.params
    with (
        run.resumable() as scratch,
        atomic(layout.POLICY) as policy,
        atomic(layout.CHECKPOINTS) as checkpoints,
    ):
        problems, practice = load_problems(layout.TRAIN), load_problems(layout.PRACTICE)
        start = policy_of(last_kept(records(params.rungs)))
        task, seed = task_of(start), params.seed
        curve = fine_tune(
            start, problems, practice, task, params.sft, seed, policy, checkpoints, scratch
        )
    save_curve("sft", curve)
