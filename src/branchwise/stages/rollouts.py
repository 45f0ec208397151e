"""Sample solutions of training problems from every checkpoint, and of validation from the last."""

from branchwise.data.imported import imported
from branchwise.data.pools import write_rollouts
from branchwise.data.rollouts import draw_rollouts
from branchwise.stages.runtime import StageRun, policy_codec
from branchwise.tasks import feedback
from branchwise.tasks.store import load_located, load_problems
from branchwise.workspace import layout
from branchwise.workspace.solving import keeping_draws


def main(run: StageRun) -> None:
    params = run.params
    seed = params.seed
    settings = params.rollouts.model_copy(
        update={"sampling": keeping_draws(params.rollouts.sampling)}
    )
    policies = [*layout.checkpoints(), layout.POLICY]
    located, most = load_located(layout.TRAIN), settings.problems
    # From its verdicts alone, a verifier would learn that every question from use goes wrong.
    from_use = [problem for place, problem in located if place == feedback.SOURCE][-(most or 0) :]
    train = [problem for place, problem in located if place != feedback.SOURCE][:most] + from_use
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
