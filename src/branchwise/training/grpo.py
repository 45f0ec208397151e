"""GRPO (Shao et al. 2024) through TRL, with the prompts and the outcomes of every other method."""

import copy
import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from branchwise.search.settings import SearchSettings
from branchwise.tasks.format import Codec
from branchwise.tasks.problem import Problem
from branchwise.training import loop
from branchwise.training.ppo import Labeller
from branchwise.training.settings import BaselineSettings, Optimisation


def train_grpo(
    model: Any,
    codec: Codec,
    problems: Sequence[Problem],
    label: Labeller,
    sampling: SearchSettings,
    settings: BaselineSettings,
    mean_length: float,
    seed: int,
    scratch: Path,
) -> loop.Curve:
    """The steps are as many as `settings.tokens` pay for, at solutions of `mean_length` tokens."""
    posed: set[str] = set()

    def outcome(
        prompts: list[str], completion_ids: list[list[int]], **_: Any
    ) -> list[float | None]:
        if not posed.issuperset(prompts):
            raise RuntimeError("this TRL does not tokenize prompts as branchwise expects")
        rollouts = []
        for question, ids in zip(prompts, completion_ids, strict=True):
            text, ended = codec.whole_text(ids).strip(), codec.is_finished(ids)
            rollouts.append({"question": question, "solution": text, "finished": ended})
        return label(rollouts)  # TRL leaves a None out of its group

    rollouts = settings.problems * settings.samples  # a batch, which makes one update
    optimisation = Optimisation(
        steps=math.ceil(settings.tokens / (rollouts * mean_length)),
        batch_size=math.gcd(rollouts, settings.batch_size),
        accumulation=rollouts // math.gcd(rollouts, settings.batch_size),
        optimiser=settings.optimiser,
        learning_rate=settings.learning_rate,
        schedule="linear",
        warmup=0,
        precision="float32",
    )
    config = GRPOConfig(
        **loop.arguments(optimisation, len(problems), seed, scratch) | {"logging_steps": 1},
        num_generations=settings.samples,
        max_completion_length=sampling.max_tokens,
        temperature=sampling.temperature,
        top_k=sampling.top_k or 0,
        top_p=sampling.top_p,
        beta=settings.kl,
        epsilon=settings.clip,
        disable_dropout=True,
    )
    codec.tokenizer.pad_token = codec.tokenizer.pad_token or codec.tokenizer.eos_token
    # TRL takes whole batches only, and would find none among too few problems.
    repeats = math.ceil(settings.problems / len(problems))
    trainer = loop.ours(GRPOTrainer)(
        model,
        config,
        optimisation,
        reward_funcs=outcome,
        train_dataset=Dataset.from_dict({"prompt": [p.question for p in problems] * repeats}),
        processing_class=_posing(codec, posed),
    )
    curve = trainer.run("GRPO")
    logs = [log for log in trainer.state.log_history if "loss" in log]
    spent = itertools.accumulate(round(rollouts * log["completions/mean_length"]) for log in logs)
    return [
        point | {"reward": log["reward"], "sampled": sampled}
        for point, log, sampled in zip(curve, logs, spent, strict=True)
    ]


def _posing(codec: Codec, posed: set[str]) -> Any:
    """A tokenizer that turns TRL's prompts, which are bare questions, into our own."""

    def encode(_: Any, text: list[str], **__: Any) -> dict[str, list[list[int]]]:
        posed.update(text)
        return {"input_ids": [codec.prompt(question) for question in text]}

    tokenizer, kind = copy.copy(codec.tokenizer), type(codec.tokenizer)
    tokenizer.__class__ = type(kind.__name__, (kind,), {"__call__": encode})
    return tokenizer
