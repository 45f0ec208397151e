"""Sample solutions of training problems from every checkpoint, and of validation from the last."""

from branchwise.data.imported import imported
from branchwise.data.pools import write_rollouts
from branchwise.data.rollouts import draw_rollouts
from branchwise.stages.runtime import StageRun, policy_codec
from branchwise.tasks.store import load_problems
from branchwise.workspace import layout
from branchwise.workspace.solving import keeping_draws


def main(run: StageRun) -> None:
    params = run.params
    seed = params.seed
    settings = params.rollouts.model_copy(
        update={"sampling": keeping_draws(params.rollouts.sampling)}
    )
    policies = [*layout.checkpoints(), layout.POLICY]
    train = load_problems(layout.TRAIN)[: settings.problems]
    validation = load_problems(layout.VALIDATION)
    with run.resumable() as scratch:
        drawn = [
            (imported(layout.SAMPLES, problems, split, policy_codec()) if settings.file else None)
            or draw_rollouts(sampled_from, problems, split, settings, seed, scratch)
            for split, problems, sampled_from in (
                ("train", train, policies),
                ("validation", validation, policies[-1:]),
            )
        ]
        write_rollouts(drawn, layout.ROLLOUTS, layout.STATES)
