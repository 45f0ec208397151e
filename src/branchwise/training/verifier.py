"""Fine-tuning a verifier's backbone on outcomes, TD(λ) returns or step labels."""

import functools
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch.nn.functional import binary_cross_entropy_with_logits
from transformers import Trainer, TrainingArguments, set_seed

from branchwise.files import Row, atomic
from branchwise.models.cards import (
    VERIFIER_VERSION,
    VerifierCard,
    policy_identity,
    vocabulary_fingerprint,
)
from branchwise.models.loading import context_length
from branchwise.progress import notice
from branchwise.reports.diagnostics import ranking_quality, step_marks
from branchwise.runtime.distributed import uses_fsdp
from branchwise.runtime.shards import training_rank
from branchwise.tasks.format import Codec
from branchwise.training import loop
from branchwise.training.losses import Pairs, platt
from branchwise.training.packing import by_prompt, collate_packed, packing_pays
from branchwise.training.probe import FittedProbe
from branchwise.training.settings import HeadSettings, ValueTraining, VerifierSettings
from branchwise.training.targets import (
    ValueExamples,
    collate,
    lambda_returns,
    scrambled,
    training_rows,
)
from branchwise.verifiers.heads import spread_loss, value_loss
from branchwise.verifiers.model import BACKBONE, Verifier, as_value

SCORING_BATCH_TOKENS = 4096
TD_WARMUP_SHARE, MOST_TD_WARMUP = 0.2, 768
UNCALIBRATED = (1.0, 0.0)
SCORING_BYTES = 4 << 30  # beside the weights
SQUARED_SLOPE = 4.0  # of the log-odds against a probability, at one half


def new_verifier(
    start: Path, policy: Path, codec: Codec, task: Row, settings: VerifierSettings, seed: int
) -> Verifier:
    set_seed(seed)
    card = VerifierCard(
        task=task,
        kind=settings.kind,
        score_range=settings.score_range,
        uncertainty=settings.uncertainty,
        head_width=settings.head_width,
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
    backbone = loop.load_trainable(start, settings, with_lm_head=False)
    if settings.gradient_checkpointing:
        backbone.activation_checkpointing_enable({"use_reentrant": False})
    return loop.with_lora(backbone, settings.lora, start) if settings.lora else backbone


def with_new_head(folder: Path, settings: HeadSettings, seed: int) -> Verifier:
    """An existing verifier, frozen, with an uncertainty branch left to fit."""
    set_seed(seed)
    old = Verifier.load(folder).requires_grad_(False)
    new = Verifier(old.backbone, old.card.model_copy(update={"uncertainty": settings.uncertainty}))
    new.head.inner, new.head.mean = old.head.inner, old.head.mean
    return new


def fit(
    verifier: Verifier,
    rows: Sequence[Row],
    codec: Codec,
    settings: ValueTraining,
    seed: int,
    scratch: Path,
    validation: Sequence[Row] = (),
) -> loop.Curve:
    """The checkpoint and the calibration are chosen on `validation`, if the settings want that."""
    # A new head leaves the values alone, which the defaults do.
    own = settings if isinstance(settings, VerifierSettings) else VerifierSettings()
    if own is settings:
        _set_calibration(verifier, UNCALIBRATED if own.loss == "cross-entropy" else None)
    rng = random.Random(seed)
    rows, context = training_rows(rows, settings, rng), context_length(verifier.backbone)
    examples = ValueExamples(rows, codec, verifier.card, context)
    arguments = loop.arguments(settings, len(examples), seed, scratch)
    arguments.update(remove_unused_columns=False, activation_checkpointing=False)

    def keep(step: int) -> None:
        trainer.gather()
        if not training_rank():
            with atomic(scratch / "kept" / f"{step}.safetensors") as draft:
                save_file(_trained_weights(verifier), draft)

    def batch_of(part: Sequence[Row]) -> dict[str, torch.Tensor]:
        if settings.random_tokens:
            part = [_with_random_tokens(one, len(codec.tokenizer), seed) for one in part]
        problems = torch.tensor([hash((*one["input_ids"][: one["prompt"]],)) for one in part])
        return (collate_packed if packed else collate)(part) | {"problems": problems}

    packed = packing_pays(examples, verifier.backbone) and not settings.random_tokens
    trainer = loop.ours(_ValueTrainer)(
        verifier,
        TrainingArguments(**arguments),
        settings,
        data_collator=batch_of,
        train_dataset=examples,
        callbacks=[loop.Keeper(own.checkpoints, keep)],
    )
    trainer.cross_entropy, trainer.ranking = own.loss == "cross-entropy", own.ranking_weight
    trainer.units = by_prompt(examples.prompts) if packed or own.ranking_weight else ()
    curve = trainer.run("verifier")
    if training_rank():
        return curve
    if uses_fsdp():  # which trained a copy, and left this one on the CPU
        trainer.optimizer.state.clear()
        trainer.model.zero_grad(set_to_none=True)
        device, size = trainer.args.device, sum(one.nbytes for one in verifier.parameters())
        torch.cuda.empty_cache()
        if device.type == "cuda" and size + SCORING_BYTES < torch.cuda.mem_get_info(device)[0]:
            verifier.to(device)
        elif device.type == "cuda":
            notice("verifier: it does not fit on one GPU, so it is scored on the CPU, slowly")
    if validation and own.checkpoints > 1:
        _restore_best(verifier, scratch / "kept", validation, codec)
    if validation and (trainer.cross_entropy if own.calibrate is None else own.calibrate):
        _calibrate(verifier, validation, codec)
    return curve


def _with_random_tokens(example: Row, vocabulary: int, seed: int) -> Row:
    """The same ones in each epoch."""
    ids = example["input_ids"]
    rng = random.Random(hash((seed, len(ids), *ids[: example["prompt"]])))
    return example | {"input_ids": rng.choices(range(vocabulary), k=len(ids))}


def _trained_weights(verifier: Verifier) -> dict[str, torch.Tensor]:
    weights = verifier.named_parameters()
    return {name: one.detach().to("cpu", copy=True) for name, one in weights if one.requires_grad}


def _restore_best(verifier: Verifier, kept: Path, validation: Sequence[Row], codec: Codec) -> None:
    """By within-problem AUROC. A tie goes to the later checkpoint."""

    def quality() -> float:
        return ranking_quality(score_rollouts(verifier, validation, codec)) or 0.0

    best, weights, name = quality(), _trained_weights(verifier), "the last step"
    for file in sorted(kept.glob("[0-9]*"), key=lambda file: -int(file.stem)):
        verifier.load_state_dict(earlier := load_file(file), strict=False)
        if (found := quality()) > best:
            best, weights, name = found, earlier, f"step {file.stem}"
    verifier.load_state_dict(weights, strict=False)
    notice(f"verifier: {name} ranks a validation problem's solutions best, with AUROC {best:.3f}")


@torch.no_grad()
def _calibrate(verifier: Verifier, validation: Sequence[Row], codec: Codec) -> None:
    kind = "outcome" if verifier.card.kind == "outcome" else "value"
    outputs, labels = [], []
    for rows, batch in _batches(verifier, validation, codec, kind):
        wanted = batch["positions"] >= 0
        outputs.append(values_at(verifier, batch, raw=True)[0][wanted].cpu())
        labels.append(
            torch.tensor([[row["label"]] for row in rows]).expand_as(wanted)[wanted.cpu()]
        )
    # An output trained by squared error is a value, and is first brought near to log-odds.
    low, high = verifier.card.score_range
    as_odds = SQUARED_SLOPE / (high - low), -SQUARED_SLOPE * (low + high) / 2 / (high - low)
    first_slope, first_shift = verifier.card.calibration or as_odds
    slope, shift = platt(first_slope * torch.cat(outputs) + first_shift, torch.cat(labels))
    _set_calibration(verifier, (slope * first_slope, slope * first_shift + shift))


def _set_calibration(verifier: Verifier, calibration: tuple[float, float] | None) -> None:
    changes = {"calibration": calibration, "format_version": VERIFIER_VERSION}
    verifier.card = verifier.card.model_copy(update=changes)


def values_at(
    model: torch.nn.Module, batch: dict[str, torch.Tensor], raw: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None]:
    if "rows" in batch:
        packing = {"position_ids": batch["position_ids"], "attention_mask": batch["mask"]}
        (mean, spread), rows = model(batch["input_ids"], raw, **packing), batch["rows"]
    else:
        mean, spread = model(batch["input_ids"], raw)
        rows = torch.arange(len(mean), device=mean.device)
    at = rows[:, None], batch["positions"]
    return mean[at], None if spread is None else spread[at]


class _ValueTrainer(Trainer):
    settings: ValueTraining
    whole: Verifier
    cross_entropy: bool
    ranking: float

    def compute_loss(self, model: Any, inputs: dict[str, torch.Tensor], **_: Any) -> torch.Tensor:
        output, spread = values_at(model, inputs, raw=True)
        mean, targets = as_value(output, self.whole.card), inputs["targets"]
        if self.settings.td_lambda < 1:
            returns = lambda_returns(mean.detach(), targets[:, -1], self.settings.td_lambda)
            # An untrained model's values are no better than noise, so they are phased in.
            if (warmup := self.settings.td_warmup) is None:
                warmup = min(MOST_TD_WARMUP, int(TD_WARMUP_SHARE * self.state.max_steps))
            trust = min(1.0, self.state.global_step / max(warmup, 1))
            targets = targets.lerp(returns.clamp(*self.whole.card.score_range), trust)
        if self.cross_entropy:
            low, high = self.whole.card.score_range
            chances = ((targets - low) / (high - low)).clamp(0, 1)
            losses = binary_cross_entropy_with_logits(output, chances, reduction="none")
            losses = losses + spread_loss(spread)
        else:
            losses = value_loss(mean, spread, targets)
        losses = losses[inputs["positions"] >= 0]
        # The processes' gradients are averaged, so each divides by their mean count of targets.
        count = self.accelerator.reduce(losses.new_tensor(len(losses)), "mean")
        if not self.ranking:
            return losses.sum() / count
        pairs = Pairs.of(inputs["targets"][:, -1], inputs["problems"].tolist())
        return losses.sum() / count + self.ranking * pairs.loss(output[:, -1])


def score_validation(
    verifier: Verifier | FittedProbe, labels: Sequence[Row], codec: Codec
) -> tuple[list[Row], list[Row]]:
    """The validation rollouts scored; and if there is uncertainty to test, scrambled ones."""
    rows, rng = [row for row in labels if row["split"] == "validation"], random.Random(0)
    score: Callable[[Sequence[Row]], list[Row]]
    if isinstance(verifier, FittedProbe):
        score = verifier.score_rollouts
    else:
        score = functools.partial(score_rollouts, verifier, codec=codec)
    shifted = [scrambled(row, rng) for row in rows] if verifier.card.uncertainty else []
    return score(rows), score(shifted) if shifted else []


def _batches(
    verifier: Verifier, rows: Sequence[Row], codec: Codec, kind: str
) -> Iterator[tuple[list[Row], dict[str, torch.Tensor]]]:
    """For scoring: some of the rollouts at a time, with their tensors."""
    verifier.eval()
    card = verifier.card.model_copy(update={"kind": kind})
    examples = ValueExamples(rows, codec, card, context_length(verifier.backbone))
    packed = packing_pays(examples, verifier.backbone)
    size = max(1, SCORING_BATCH_TOKENS // int(examples.lengths.max()))
    for start in range(0, len(examples), size):
        part = examples[start : start + size]
        batch = (collate_packed if packed else collate)(part)
        device = verifier.backbone.device
        yield (
            examples.rows[start : start + size],
            {name: one.to(device) for name, one in batch.items()},
        )


@torch.inference_mode()
def score_rollouts(verifier: Verifier, rows: Sequence[Row], codec: Codec) -> list[Row]:
    """For diagnostics: each rollout's label, and its probability and deviation after each step."""
    low, high = verifier.card.score_range
    scored = []
    for part, batch in _batches(verifier, rows, codec, "value"):
        mean, spread = values_at(verifier, batch)
        chances = ((mean - low) / (high - low)).clamp(0, 1).tolist()
        deviations = None if spread is None else (spread.norm(dim=-1) / (high - low)).tolist()
        for number, row in enumerate(part):
            steps = slice(-len(row["step_ends"]), None)
            scored.append(
                {"question": row["question"], "label": row["label"], "steps": step_marks(row)}
                | {"scores": chances[number][steps]}
                | {"deviations": deviations[number][steps] if deviations else None}
            )
    return scored
