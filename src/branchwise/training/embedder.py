"""Fine-tuning a sentence-transformers model to tell which steps say the same (Fetch, 3.1.2)."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from datasets import Dataset
from sentence_transformers import (
    SentenceTransformer,
    SentenceTransformerTrainer,
    SentenceTransformerTrainingArguments,
)
from sentence_transformers.sentence_transformer.modules import Pooling
from transformers import set_seed

from branchwise.files import Row
from branchwise.models.loading import explained, without_load_report
from branchwise.training import loop
from branchwise.training.examples import held_out
from branchwise.training.settings import EmbedderSettings

MARGIN = 1e-4


def cosine_cross_entropy(cosine: torch.Tensor, label: torch.Tensor) -> torch.Tensor:
    """Equation 5. The cosine is the probability itself, not a logit."""
    chance = MARGIN + (1 - 2 * MARGIN) * cosine.float().clamp(0, 1)
    # A clamp alone would leave no gradient for equal steps whose cosine is negative.
    below = label * (-cosine.float()).relu()
    return (below - label * chance.log() - (1 - label) * (1 - chance).log()).mean()


class _Loss(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Iterable[dict[str, Any]], labels: torch.Tensor) -> torch.Tensor:
        a, b = (self.model(side)["sentence_embedding"].float() for side in features)
        return cosine_cross_entropy(torch.cosine_similarity(a, b), labels.float())


class _Trainer(SentenceTransformerTrainer):
    def add_model_card_callback(self, *_: Any) -> None:
        """No model card is written, so nothing is computed or looked up for one."""


def train_embedder(
    start: str,
    pairs: Sequence[Row],
    settings: EmbedderSettings,
    seed: int,
    output: Path,
    scratch: Path,
    tested_on: Sequence[Row] = (),
) -> tuple[loop.Curve, Row]:
    """Also returns the correlation, before and after, with `tested_on` or held-out problems."""
    set_seed(seed)
    held = held_out((pair["question"] for pair in pairs), seed, f"pairs.{settings.pairs}")
    unseen = [*tested_on] or [pair for pair in pairs if pair["question"] in held]
    training = [{k: p[k] for k in ("a", "b", "label")} for p in pairs if p["question"] not in held]

    with explained(start) as source, without_load_report():
        model = SentenceTransformer(str(source))
    if settings.pooling:
        pooling = Pooling(model[0].get_embedding_dimension(), settings.pooling)
        model = SentenceTransformer(modules=[model[0], pooling])
    model.tokenizer.pad_token = model.tokenizer.pad_token or model.tokenizer.eos_token
    model.config.pad_token_id = model.tokenizer.pad_token_id
    before = correlation(model, unseen)
    trainer = loop.ours(_Trainer)(
        model,
        SentenceTransformerTrainingArguments(
            **loop.arguments(settings, len(training), seed, scratch) | {"fsdp": None}
        ),
        settings,
        train_dataset=Dataset.from_list(training),
        loss=_Loss(model),
    )
    curve = trainer.run("embedder")
    model.save(str(output), create_model_card=False)
    figures = {"before": before, "after": correlation(model, unseen)}
    return curve, {"format_version": 1, "held_out_pairs": len(unseen), "correlation": figures}


def correlation(model: Any, pairs: Sequence[Row]) -> float | None:
    """Pearson's, between cosine similarity and label; None if either never varies."""
    a, b = (
        model.encode([pair[side] for pair in pairs], batch_size=256, normalize_embeddings=True)
        for side in "ab"
    )
    cosines, labels = (a * b).sum(axis=1), np.array([pair["label"] for pair in pairs])
    return float(np.corrcoef(cosines, labels)[0, 1]) if cosines.std() and labels.std() else None
