"""What a verifier is trained towards, and at which tokens."""

import functools
import random
import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.models.cards import VerifierCard
from branchwise.tasks.format import Codec
from branchwise.training.settings import ValueTraining


def lambda_returns(values: torch.Tensor, outcome: torch.Tensor, td_lambda: float) -> torch.Tensor:
    """Fetch's equation 6 for (rows, steps) values whose last column is the finished solution."""
    returns = outcome[:, None].expand_as(values).clone()
    for step in reversed(range(values.shape[1] - 2)):
        returns[:, step] = (1 - td_lambda) * values[:, step + 1] + td_lambda * returns[:, step + 1]
    return returns


def training_rows(rows: Sequence[Row], settings: ValueTraining, rng: random.Random) -> list[Row]:
    by_question = defaultdict(list)
    last = max((row.get("checkpoint") or 0 for row in rows), default=0) * settings.last_checkpoint
    for row in rows:
        if row["split"] == "train" and (row.get("checkpoint") or last) >= last:
            by_question[row["question"]].append(row)
    chosen = []
    for question, own in by_question.items():
        if not (settings.exclude and re.search(settings.exclude, question)):
            chosen += rng.sample(own, min(settings.per_problem or len(own), len(own)))
    if not chosen:
        raise InputError(f"exclude: '{settings.exclude}' leaves no problem to train on")
    return chosen


def value_examples(rows: Sequence[Row], codec: Codec, card: VerifierCard) -> list[dict[str, Any]]:
    """`input_ids`, their `prompt`'s length, the `positions` with a target, and the `targets`."""
    prompt_of = functools.lru_cache(maxsize=4096)(codec.prompt)
    low, high = card.score_range
    examples = []
    for row in rows:
        prompt = prompt_of(row["question"])
        ends = {
            "value": [0, *row["step_ends"]],  # 0: the bare question, which LiteSearch scores
            "token": range(len(row["tokens"]) + 1),
            "outcome": row["step_ends"][-1:],
            "process": row["step_ends"],
        }[card.kind]
        labels = row["step_labels"] if card.kind == "process" else [row["label"]] * len(ends)
        examples.append(
            {
                "input_ids": prompt + row["tokens"],
                "prompt": len(prompt),
                "positions": [len(prompt) + end - 1 for end in ends],
                "targets": [low + (high - low) * label for label in labels],
            }
        )
    return examples


def scrambled(row: Row, rng: random.Random) -> Row:
    """A rollout unlike any trained on: each step's tokens in random order, but for its last."""
    tokens: list[int] = []
    for end in row["step_ends"]:
        *inner, last = row["tokens"][len(tokens) : end]
        tokens += [*rng.sample(inner, len(inner)), last]
    return row | {"tokens": tokens}


def collate(examples: Sequence[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Tokens are padded on the right. Positions are padded on the left with -1, so that every
    row's last column is its finished solution."""
    tokens = max(len(example["input_ids"]) for example in examples)
    steps = max(len(example["positions"]) for example in examples)
    return {
        "input_ids": torch.tensor([(e["input_ids"] + [0] * tokens)[:tokens] for e in examples]),
        "positions": torch.tensor([([-1] * steps + e["positions"])[-steps:] for e in examples]),
        "targets": torch.tensor([([0.0] * steps + e["targets"])[-steps:] for e in examples]),
    }
