"""For `branchwise doctor`: a first step of each further trainer. Each gives its loss."""

import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from branchwise.files import Row
from branchwise.models.loading import load_model, load_tokenizer
from branchwise.runtime.distributed import distribute, leave_training
from branchwise.runtime.process import visible_devices
from branchwise.runtime.shards import training_rank
from branchwise.solver.solver import Solver
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.problem import Problem
from branchwise.tasks.registry import TaskSettings, describe
from branchwise.training import settings
from branchwise.training.verifier import fit, new_verifier

QUESTIONS = [f"What is {number} plus 1?" for number in range(4)]
PROBLEMS = [Problem(question, solutions=("It is so.",)) for question in QUESTIONS]
SMALL = {"tokens": 8, "problems": 2, "samples": 2, "batch_size": 4}


def _in_turn(rollouts: Sequence[Row]) -> list[float | None]:
    return [float(number % 2) for number in range(len(rollouts))]


def _embedder(policy: Path) -> float:
    from branchwise.training.embedder import train_embedder

    pairs = [{"question": q, "a": q, "b": b, "label": 1.0} for q in QUESTIONS for b in QUESTIONS]
    own, work = settings.EmbedderSettings(pairs="", steps=1), policy.with_name("embedder")
    return train_embedder(str(policy), pairs, own, 0, work / "model", work)[0][0]["loss"]


def _reward_model(policy: Path) -> float:
    from branchwise.training.reward import train_reward_model

    own = settings.RewardModelSettings(model=str(policy), file="", steps=1)
    pairs, work = [(question, "Yes.", "No.") for question in QUESTIONS], policy.with_name("reward")
    return float(train_reward_model(pairs, own, 0, work / "model", work)["curve"][0]["loss"])


def _ppo(policy: Path) -> float:
    from branchwise.training.ppo import Ppo

    solver, task = Solver(policy, method="sample", max_tokens=4), describe(TaskSettings())
    codec = solver.engine.policy.codec
    critic = new_verifier(policy, policy, codec, task, settings.VerifierSettings(), 0)
    ppo = Ppo(solver, critic, settings.BaselineSettings.parse(SMALL | {"method": "ppo"}))
    return ppo.train(PROBLEMS, _in_turn, policy.with_name("ppo"))[0]["loss"]


def _grpo(policy: Path) -> float:
    from branchwise.training.grpo import train_grpo

    sampling, codec = (
        Solver(policy, max_tokens=4).settings,
        Codec(StepFormat(), load_tokenizer(policy)),
    )
    own, work = (
        settings.BaselineSettings.parse(SMALL | {"method": "grpo"}),
        policy.with_name("grpo"),
    )
    return train_grpo(load_model(policy), codec, PROBLEMS, _in_turn, sampling, own, 4, 0, work)[0][
        "loss"
    ]


FIRST_STEPS = {"embedder": _embedder, "reward model": _reward_model, "PPO": _ppo, "GRPO": _grpo}


def with_fsdp(policy: Path) -> float:
    """On two devices, or else on two CPU processes. They start before any device is used."""
    hidden = ["env", "CUDA_VISIBLE_DEVICES="] if len(visible_devices()) < 2 else []
    command = [*hidden, sys.executable, "-m", __name__, str(policy)]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    if done.returncode:
        raise RuntimeError(done.stderr.strip().rpartition("\n")[2])
    return float(json.loads(policy.with_name("fsdp.json").read_text()))


def _sharded_step(policy: Path) -> None:
    distribute(2, fsdp=True)
    own = settings.VerifierSettings(steps=1, batch_size=2, precision="bfloat16")
    codec = Codec(StepFormat(), load_tokenizer(policy))
    verifier = new_verifier(policy, policy, codec, describe(TaskSettings()), own, 0)
    rollout = {"split": "train", "tokens": [1, 2, 3], "step_ends": [3], "label": 1.0}
    rows = [rollout | {"question": question} for question in QUESTIONS]
    curve = fit(verifier, rows, codec, own, 0, policy.with_name("fsdp"))
    if not training_rank():
        policy.with_name("fsdp.json").write_text(json.dumps(curve[0]["loss"]))
    leave_training()


if __name__ == "__main__":
    _sharded_step(Path(sys.argv[1]))
