"""Sample a split's problems once, for all the searches that can replay those samples."""

from branchwise.data.pools import write_pool
from branchwise.data.rollouts import draw_rollouts
from branchwise.files import atomic
from branchwise.stages.runtime import StageRun
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.solving import keeping_draws


def main(run: StageRun) -> None:
    params = run.params
    split, seed = run.entry, params.seed
    settings, source = params.pool_settings(split), layout.PROBLEMS / f"{split}.jsonl"
    settings = settings.model_copy(update={"sampling": keeping_draws(settings.sampling)})
    with run.resumable() as scratch:
        drawn = draw_rollouts(
            [layout.POLICY], load_problems(source), split, settings, seed, scratch
        )
        with atomic(layout.POOLS / split) as folder:
            write_pool(drawn, folder)
