"""Training a verifier by regression on outcomes, TD(λ) returns or step labels."""

import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import Trainer, TrainingArguments, set_seed

from branchwise.files import Row
from branchwise.models.cards import VerifierCard, policy_identity, vocabulary_fingerprint
from branchwise.models.loading import context_length, load_model
from branchwise.tasks.format import Codec
from branchwise.training import loop
from branchwise.training.examples import that_fit
from branchwise.training.packing import by_prompt, collate_packed, packing_pays
from branchwise.training.settings import HeadSettings, ValueTraining, VerifierSettings
from branchwise.training.targets import (
    collate,
    lambda_returns,
    scrambled,
    training_rows,
    value_examples,
)
from branchwise.verifiers.heads import value_loss
from branchwise.verifiers.model import BACKBONE, Verifier

SCORING_BATCH_TOKENS = 4096


def new_verifier(
    start: Path, policy: Path, codec: Codec, task: Row, settings: VerifierSettings, seed: int
) -> Verifier:
    set_seed(seed)
    card = VerifierCard(
        task=task,
        kind=settings.kind,
        score_range=settings.score_range,
        uncertainty=settings.uncertainty,
        policy=policy_identity(policy),
        vocabulary=vocabulary_fingerprint(codec.tokenizer),
    )
    return Verifier(_trainable(start, settings), card)


def continued(folder: Path, policy: Path, settings: VerifierSettings, seed: int) -> Verifier:
    """An existing verifier, to be trained further for another policy."""
    set_seed(seed)
    verifier = Verifier.load(folder, _trainable(folder / BACKBONE, settings))
    verifier.card = verifier.card.model_copy(update={"policy": policy_identity(policy)})
    return verifier


def _trainable(start: Path, settings: VerifierSettings) -> Any:
    backbone = load_model(start, with_lm_head=False)
    if settings.gradient_checkpointing:
        backbone.activation_checkpointing_enable({"use_reentrant": False})
    return loop.with_lora(backbone, settings.lora, start) if settings.lora else backbone


def with_new_head(folder: Path, settings: HeadSettings, seed: int) -> Verifier:
    """An existing verifier, frozen, with an uncertainty branch left to fit."""
    set_seed(seed)
    old = Verifier.load(folder).requires_grad_(False)
    new = Verifier(old.backbone, old.card.model_copy(update={"uncertainty": settings.uncertainty}))
    new.head.mean = old.head.mean
    return new


def fit(
    verifier: Verifier,
    rows: Sequence[Row],
    codec: Codec,
    settings: ValueTraining,
    seed: int,
    scratch: Path,
) -> loop.Curve:
    rng = random.Random(seed)
    examples = value_examples(training_rows(rows, settings, rng), codec, verifier.card)
    examples = that_fit(examples, context_length(verifier.backbone))
    if settings.random_tokens:
        vocabulary = range(len(codec.tokenizer))
        for example in examples:
            example["input_ids"] = rng.choices(vocabulary, k=len(example["input_ids"]))
    arguments = loop.arguments(settings, len(examples), seed, scratch)
    arguments.update(remove_unused_columns=False, activation_checkpointing=False)
    packed = packing_pays(examples, verifier.backbone)
    trainer = loop.ours(_ValueTrainer)(
        verifier,
        TrainingArguments(**arguments),
        settings,
        data_collator=collate_packed if packed else collate,
        train_dataset=examples,
    )
    trainer.units = by_prompt(examples) if packed else ()
    return trainer.run("verifier")


def values_at(
    model: torch.nn.Module, batch: dict[str, torch.Tensor]
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if "rows" in batch:
        packing = {"position_ids": batch["position_ids"], "attention_mask": batch["mask"]}
        (mean, spread), rows = model(batch["input_ids"], **packing), batch["rows"]
    else:
        mean, spread = model(batch["input_ids"])
        rows = torch.arange(len(mean), device=mean.device)
    at = rows[:, None], batch["positions"]
    return mean[at], None if spread is None else spread[at]


class _ValueTrainer(Trainer):
    settings: ValueTraining
    whole: Verifier

    def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], **_: Any) -> torch.Tensor:
        mean, spread = values_at(model, inputs)
        targets = inputs["targets"]
        if self.settings.td_lambda < 1:
            returns = lambda_returns(mean.detach(), targets[:, -1], self.settings.td_lambda)
            # An untrained model's values are no better than noise, so they are phased in.
            trust = min(1.0, self.state.global_step / max(self.settings.td_warmup, 1))
            targets = targets.lerp(returns.clamp(*self.whole.card.score_range), trust)
        losses = value_loss(mean, spread, targets)[inputs["positions"] >= 0]
        # The processes' gradients are averaged, so each divides by their mean count of targets.
        count = self.accelerator.reduce(losses.new_tensor(len(losses)), "mean")
        return losses.sum() / count


def score_validation(
    verifier: Verifier, labels: Sequence[Row], codec: Codec
) -> tuple[list[Row], list[Row]]:
    """The validation rollouts scored; and if there is uncertainty to test, scrambled ones."""
    rows, rng = [row for row in labels if row["split"] == "validation"], random.Random(0)
    scored = score_rollouts(verifier, rows, codec)
    if not verifier.card.uncertainty:
        return scored, []
    return scored, score_rollouts(verifier, [scrambled(row, rng) for row in rows], codec)


@torch.inference_mode()
def score_rollouts(verifier: Verifier, rows: Sequence[Row], codec: Codec) -> list[Row]:
    """For diagnostics: each rollout's label, and its probability and deviation after each step."""
    verifier.eval()
    low, high = verifier.card.score_range
    examples = value_examples(rows, codec, verifier.card.model_copy(update={"kind": "value"}))
    examples = [example | {"row": row} for example, row in zip(examples, rows, strict=True)]
    examples = that_fit(examples, context_length(verifier.backbone))
    size = max(1, SCORING_BATCH_TOKENS // max(len(e["input_ids"]) for e in examples))
    scored = []
    for start in range(0, len(examples), size):
        part = examples[start : start + size]
        batch = {name: t.to(verifier.backbone.device) for name, t in collate(part).items()}
        mean, spread = values_at(verifier, batch)
        chances = ((mean - low) / (high - low)).clamp(0, 1).tolist()
        deviations = None if spread is None else (spread.norm(dim=-1) / (high - low)).tolist()
        for number, row in enumerate(example["row"] for example in part):
            steps = slice(-len(row["step_ends"]), None)
            scored.append(
                {"question": row["question"], "label": row["label"]}
                | {"scores": chances[number][steps]}
                | {"deviations": deviations[number][steps] if deviations else None}
            )
    return scored
