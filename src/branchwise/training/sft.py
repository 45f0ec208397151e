"""Supervised fine-tuning of the policy, keeping checkpoints on the way."""

import random
import shutil
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Any

from transformers import TrainingArguments, set_seed

from branchwise.files import atomic
from branchwise.models.cards import PolicyCard, policy_identity
from branchwise.models.loading import (
    Loading,
    adapter_chain,
    context_length,
    load_config,
    load_model,
    load_tokenizer,
    pick_device,
)
from branchwise.progress import aside
from branchwise.runtime.distributed import uses_fsdp, world_size
from branchwise.runtime.process import keeping_free_memory
from branchwise.tasks.format import Codec, StepFormat
from branchwise.tasks.problem import Problem
from branchwise.training import loop
from branchwise.training.examples import imitation_examples, save_policy
from branchwise.training.flat import FlatModel, FlatTrainer, can_flatten, collate_flat
from branchwise.training.packing import common_opening, opening_with, split_opening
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
        aside(f"SFT is skipped (no epochs, or no worked solutions): the policy is {base}")
        shutil.copytree(base, policy, symlinks=True)
        PolicyCard(task=task, identity=policy_identity(base)).save(policy)
        return []

    rng = random.Random(seed)
    data = [_at_most(settings.per_problem, problem, rng) for problem in problems]
    data += rng.sample(practice, min(settings.replay, len(practice)))
    with Imitation(base, [*data, *found], task, settings, seed, scratch) as imitation:
        curve = imitation.run(policy, settings.checkpoints if checkpoints else 1)
    if checkpoints:
        for kept in (scratch / "kept").glob("[0-9]*"):
            shutil.copytree(kept, checkpoints / kept.name)
    return curve


class Imitation(ExitStack):
    """A model that is about to learn the problems' solutions."""

    def __init__(
        self,
        base: Path,
        problems: Sequence[Problem],
        task: dict[str, Any],
        settings: SftSettings,
        seed: int,
        scratch: Path,
        adapter: Path | None = None,
    ) -> None:
        """`adapter` is one on `base` to go on training, in place of a new one."""
        from peft import PeftModel

        super().__init__()
        set_seed(seed)
        self._task, self.settings, self._seed, self._scratch = task, settings, seed, scratch
        is_flat = _can_train_flat(base, settings)
        # The flat pass makes its own copy of the weights. An adapter is merged in float32.
        as_stored = is_flat and len(adapter_chain(base)) == 1
        model = (
            load_model(base, Loading("auto")) if as_stored else loop.load_trainable(base, settings)
        )
        self._tokenizer = load_tokenizer(base)
        codec = Codec(StepFormat.of(task), self._tokenizer)
        self.examples = imitation_examples(problems, codec, context_length(model))
        # Checkpointing drops the cache, and FSDP trains a copy of the model.
        if not (is_flat or settings.gradient_checkpointing or uses_fsdp()):
            opening, self.examples = split_opening(self.examples, model)
            if opening:
                self.enter_context(opening_with(model, opening))
        if adapter:
            model = PeftModel.from_pretrained(model, str(adapter), is_trainable=True)
            config = model.peft_config["default"]
            config.target_modules = sorted(config.target_modules)  # a set is saved in any order
        elif settings.lora:
            model = loop.with_lora(model, settings.lora, base, "CAUSAL_LM")
        self._model, self._flat = model, FlatModel(model, settings.precision) if is_flat else None
        if is_flat:
            self.enter_context(keeping_free_memory())

    @property
    def length(self) -> float:
        """The mean tokens of an example, without the opening that all share."""
        lengths = (len(one["input_ids"]) for one in self.examples)
        return fmean(lengths) - len(common_opening(self.examples))

    def seconds_a_step(self) -> float:
        return float(self._trainer(self.settings).seconds_a_step())

    def run(self, policy: Path, checkpoints: int = 1, steps: int | None = None) -> loop.Curve:
        """So many `steps` learn the first examples, if they are too few for all."""
        from peft.helpers import disable_input_dtype_casting

        settings = self.settings
        if steps:
            settings = settings.model_copy(update={"steps": steps})
            del self.examples[steps * settings.batch_size * settings.accumulation :]

        def keep(step: int) -> None:
            trainer.gather()
            with atomic(self._scratch / "kept" / str(step)) as folder:
                save_policy(self._model, self._tokenizer, folder, self._task)

        trainer = self._trainer(settings)
        trainer.add_callback(loop.Keeper(checkpoints, keep))
        # PEFT would widen each layer's input, only for autocast to narrow it again.
        with disable_input_dtype_casting(self._model, active=trainer.args.bf16):
            curve: loop.Curve = trainer.run("SFT")
        save_policy(self._model, self._tokenizer, policy, self._task)
        return curve

    def _trainer(self, settings: SftSettings) -> Any:
        arguments = loop.arguments(settings, len(self.examples), self._seed, self._scratch)
        if self._flat:
            plain = TrainingArguments(**arguments, remove_unused_columns=False)
            data = {"train_dataset": self.examples, "data_collator": collate_flat}
            trainer = loop.ours(FlatTrainer)(self._model, plain, settings, **data)
            trainer.flat = self._flat
            return trainer

        from datasets import Dataset
        from trl import SFTConfig, SFTTrainer

        # The codec has made the tokens.
        prepared = {"max_length": None, "dataset_kwargs": {"skip_prepare_dataset": True}}
        return loop.ours(SFTTrainer)(
            self._model,
            SFTConfig(**arguments, **prepared),
            settings,
            train_dataset=Dataset.from_list(self.examples),
            processing_class=self._tokenizer,
        )


def _can_train_flat(base: Path, settings: SftSettings) -> bool:
    is_alone = pick_device("auto").type == "cpu" and world_size() == 1 and not uses_fsdp()
    suits = settings.lora and is_alone and not settings.gradient_checkpointing
    return bool(suits) and can_flatten(load_config(adapter_chain(base)[0]))


def _at_most(count: int | None, problem: Problem, rng: random.Random) -> Problem:
    if count is None or len(problem.solutions) <= count:
        return problem
    return replace(problem, solutions=tuple(rng.sample(problem.solutions, count)))
