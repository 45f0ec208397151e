"""Other ways to improve the policy with outcomes, each within a budget of sampled tokens."""

from pathlib import Path
from statistics import fmean

from branchwise.pipeline.stage import stored_task
from branchwise.files import Row, atomic, load_table
from branchwise.labelling.collecting import collect
from branchwise.labelling.outcomes import Outcomes
from branchwise.labelling.settings import CollectSettings
from branchwise.models.loading import load_model
from branchwise.pipeline import layout
from branchwise.pipeline.distilling import distil
from branchwise.pipeline.params import Params
from branchwise.pipeline.verifying import policy_codec
from branchwise.solver.solver import Solver
from branchwise.tasks.store import load_problems
from branchwise.training.examples import save_policy
from branchwise.training.ppo import Ppo
from branchwise.training.settings import VerifierSettings
from branchwise.training.verifier import new_verifier
from branchwise.verifiers.model import Verifier


def train_baseline(params: Params, name: str, scratch: Path) -> Row:
    """Returns its training curve, and the tokens that it sampled."""
    settings, output, seed = params.baselines[name], layout.BASELINES / name, params.seed
    problems, task, codec = load_problems(layout.TRAIN), stored_task()["task"], policy_codec()
    solver = Solver(layout.POLICY, method="sample", seed=seed, **settings.sampling)
    outcomes = Outcomes(solver.task, params.reward_in(), problems)

    if settings.method == "rejection":
        solver = solver.variant(budget=max(1, settings.tokens // len(problems)))
        rows, sampled = collect(solver, problems, CollectSettings(), scratch)
        labelled = list(outcomes.labelled(rows, scratch))
        return distil(params, labelled, output, scratch) | {"sampled": sampled}

    if settings.method == "ppo":
        if settings.critic:
            critic = Verifier.load(layout.VERIFIERS / settings.critic)
        else:
            critic = new_verifier(
                layout.POLICY, layout.POLICY, codec, task, VerifierSettings(), seed
            )
        ppo = Ppo(solver, critic, settings)
        model, curve = ppo.policy, ppo.train(problems, outcomes.of, scratch)
    else:
        from branchwise.training.grpo import train_grpo

        model = load_model(layout.POLICY)
        length = fmean(len(row["tokens"]) for row in load_table(layout.LABELS))
        curve = train_grpo(
            model, codec, problems, outcomes.of, solver.settings, settings, length, seed, scratch
        )
    with atomic(output) as folder:
        save_policy(model, codec.tokenizer, folder, task)
    return {"curve": curve, "sampled": curve[-1]["sampled"]}
