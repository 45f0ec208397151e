"""Supervised fine-tuning of the policy through TRL, keeping checkpoints on the way."""

import random
import shutil
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers import set_seed

from branchwise.files import atomic
from branchwise.models.cards import PolicyCard, policy_identity
from branchwise.models.loading import context_length, load_tokenizer
from branchwise.progress import notice
from branchwise.runtime.distributed import uses_fsdp
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.problem import Problem
from branchwise.training import loop
from branchwise.training.examples import imitation_examples, save_policy
from branchwise.training.packing import opening_with, split_opening
from branchwise.training.settings import SftSettings


def fine_tune(
    base: Path,
    problems: Sequence[Problem],
    practice: Sequence[Problem],
    task: dict[str, Any],
    settings: SftSettings,
    seed: int,
    policy: Path,
    checkpoints: Path | None,
    scratch: Path,
    found: Sequence[Problem] = (),
) -> loop.Curve:
    """Writes the policy, and in `checkpoints` a numbered folder for each earlier checkpoint."""
    if checkpoints:
        checkpoints.mkdir()
    if not (settings.epochs or settings.steps) or not any(p.solutions for p in [*problems, *found]):
        notice("SFT is skipped (no epochs, or no worked solutions): the policy is the base model")
        shutil.copytree(base, policy)
        PolicyCard(task=task, identity=policy_identity(base)).save(policy)
        return []

    from datasets import Dataset
    from peft.helpers import disable_input_dtype_casting
    from trl import SFTConfig, SFTTrainer

    set_seed(seed)
    rng = random.Random(seed)
    model, tokenizer = loop.load_trainable(base, settings), load_tokenizer(base)
    data = [_at_most(settings.per_problem, problem, rng) for problem in problems]
    data += rng.sample(practice, min(settings.replay, len(practice)))
    data += found
    codec = Codec(StepFormat.of(task), tokenizer)
    examples = imitation_examples(data, codec, context_length(model))
    sharing: AbstractContextManager[None] = nullcontext()
    # Checkpointing drops the cache, and FSDP trains a copy of the model.
    if not (settings.gradient_checkpointing or uses_fsdp()):
        opening, examples = split_opening(examples, model)
        sharing = opening_with(model, opening) if opening else sharing
    if settings.lora:
        model = loop.with_lora(model, settings.lora, base, "CAUSAL_LM")

    def keep(step: int) -> None:
        trainer.gather()
        with atomic(scratch / "kept" / str(step)) as folder:
            save_policy(model, tokenizer, folder, task)

    trainer = loop.ours(SFTTrainer)(
        model,
        SFTConfig(
            **loop.arguments(settings, len(examples), seed, scratch),
            max_length=None,
            dataset_kwargs={"skip_prepare_dataset": True},  # the codec has made the tokens
        ),
        settings,
        train_dataset=Dataset.from_list(examples),
        processing_class=tokenizer,
        callbacks=[loop.Keeper(settings.checkpoints if checkpoints else 1, keep)],
    )
    # PEFT would widen each layer's input, only for autocast to narrow it again.
    with sharing, disable_input_dtype_casting(model, active=trainer.args.bf16):
        curve = trainer.run("SFT")
    save_policy(model, tokenizer, policy, task)
    if checkpoints:
        for kept in (scratch / "kept").glob("[0-9]*"):
            shutil.copytree(kept, checkpoints / kept.name)
    return curve


def _at_most(count: int | None, problem: Problem, rng: random.Random) -> Problem:
    if count is None or len(problem.solutions) <= count:
        return problem
    return replace(problem, solutions=tuple(rng.sample(problem.solutions, count)))
