"""Train an entry of `baselines`: rejection sampling or its control, PPO or GRPO."""

import json
from pathlib import Path
from statistics import fmean

from branchwise.data.collect import collect
from branchwise.data.outcomes import Outcomes
from branchwise.data.settings import CollectSettings
from branchwise.files import Row, atomic, write_json
from branchwise.models.loading import load_model
from branchwise.stages.distil import distil
from branchwise.stages.runtime import StageRun, policy_codec, task_of
from branchwise.tables import load_table, rows_of, write_table
from branchwise.tasks.store import load_problems
from branchwise.training.examples import save_policy
from branchwise.training.ppo import Ppo
from branchwise.training.settings import VerifierSettings
from branchwise.training.verifier import new_verifier
from branchwise.verifiers.model import Verifier
from branchwise.workspace import layout
from branchwise.workspace.params import Params
from branchwise.workspace.solving import replay_stored, stage_solver

SAMPLED, COUNT = "sampled.parquet", "sampled.json"


def sample_for_rejection(params: Params, name: str, scratch: Path) -> Row:
    """Stores the labelled samples, unless they are there, and returns how many tokens they took."""
    if not (scratch / COUNT).exists():
        settings, problems = params.baselines[name], load_problems(layout.TRAIN)
        sharing = min(settings.most_problems or len(problems), len(problems))
        paid: Row = settings.sampling | {"budget": max(1, settings.tokens // sharing)}
        solver = stage_solver(params, layout.POLICY, paid | {"method": "sample"}, params.seed)
        replay_stored(solver, params, "train")
        rows, sampled = collect(solver, problems, CollectSettings(problems=sharing), scratch)
        solver.close()
        outcomes = Outcomes(solver.task, params.reward_in(), problems)
        write_table(scratch / SAMPLED, outcomes.labelled(rows, scratch))
        write_json(scratch / COUNT, {"sampled": sampled})
    count: Row = json.loads((scratch / COUNT).read_bytes())
    return count


def train_baseline(params: Params, name: str, scratch: Path) -> Row:
    """Returns its training curve, and the tokens that it sampled."""
    settings, output, seed = params.baselines[name], layout.BASELINES / name, params.seed
    if settings.distils:
        sampled, rows = sample_for_rejection(params, name, scratch), load_table(scratch / SAMPLED)
        own = settings.model_dump(include={"steps", "keep"}, exclude_none=True)
        changes = params.iteration.distil.model_copy(update=own)
        if settings.method == "unfiltered":
            rows = [row | {"label": 1, "reward": 0} for row in rows]
            # No problem looks hard now, and each would be left with a single solution.
            changes = changes.model_copy(update={"favour_hard": False})
        return distil(params, changes, rows, output, scratch) | sampled

    problems, task, codec = load_problems(layout.TRAIN), task_of(layout.POLICY), policy_codec()
    online = settings.sampling | {"method": "sample", "keep_draws": ""}  # as the weights move
    solver = stage_solver(params, layout.POLICY, online, seed)
    outcomes = Outcomes(solver.task, params.reward_in(), problems)
    if settings.method == "ppo":
        if settings.critic:
            critic = Verifier.load(layout.VERIFIERS / settings.critic)
        else:
            critic = new_verifier(
                layout.POLICY, layout.POLICY, codec, task, VerifierSettings(), seed
            )
        ppo = Ppo(solver, critic, settings)
        model, curve = ppo.policy, ppo.train(problems, outcomes.labels, scratch)
    else:
        from branchwise.training.grpo import train_grpo

        model = load_model(layout.POLICY)
        length = fmean(len(row["tokens"]) for row in rows_of(layout.LABELS, ["tokens"]))
        curve = train_grpo(
            model,
            codec,
            problems,
            outcomes.labels,
            solver.settings,
            settings,
            length,
            seed,
            scratch,
        )
    with atomic(output) as folder:
        save_policy(model, codec.tokenizer, folder, task)
    return {"curve": curve, "sampled": curve[-1]["sampled"]}


def main(run: StageRun) -> None:
    params = run.params
    name = run.entry
    with run.resumable() as scratch:
        figures = train_baseline(params, name, scratch)
    run.save_work(layout.BASELINE_REPORTS / name / "training.json", figures)
