"""What a verifier is trained towards, and at which tokens."""

import functools
import random
import re
import sys
from array import array
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from branchwise.errors import InputError
from branchwise.files import Row
from branchwise.models.cards import VerifierCard
from branchwise.tables import Picked, outlines
from branchwise.tasks.format import Codec
from branchwise.training.examples import fitting
from branchwise.training.settings import ValueTraining


def lambda_returns(values: torch.Tensor, outcome: torch.Tensor, td_lambda: float) -> torch.Tensor:
    """Fetch's equation 6 for (rows, steps) values whose last column is the finished solution."""
    returns = outcome[:, None].expand_as(values).clone()
    for step in reversed(range(values.shape[1] - 2)):
        returns[:, step] = (1 - td_lambda) * values[:, step + 1] + td_lambda * returns[:, step + 1]
    return returns


def training_rows(rows: Sequence[Row], settings: ValueTraining, rng: random.Random) -> Picked:
    by_question: dict[str, array[int]] = defaultdict(lambda: array("q"))
    first = 0  # of the checkpoints whose rollouts count. A round's rollouts have none.
    if settings.last_checkpoint:
        first = max((row.get("checkpoint") or 0 for row in outlines(rows)), default=0)
    for index, row in enumerate(outlines(rows)):
        if row["split"] == "train" and (row.get("checkpoint") or first) >= first:
            by_question[row["question"]].append(index)
    chosen = array("q")
    for question, own in by_question.items():
        if not (settings.exclude and re.search(settings.exclude, question)):
            chosen.extend(rng.sample(own, min(settings.per_problem or len(own), len(own))))
    if not chosen:
        raise InputError(f"exclude: '{settings.exclude}' leaves no problem to train on")
    return Picked(rows, chosen)


def labelled_ends(row: Row, kind: str) -> list[tuple[int, float]]:
    """After how many of a rollout's tokens this kind of verifier learns, and which label."""
    if kind == "process":
        return [*zip(row["step_ends"], row["step_labels"], strict=True)]
    ends = {
        "value": [0, *row["step_ends"]],  # 0: the bare question, which LiteSearch scores
        "token": range(len(row["tokens"]) + 1),
        "outcome": row["step_ends"][-1:],
    }[kind]
    return [(end, row["label"]) for end in ends]


class ValueExamples(Sequence[dict[str, Any]]):
    """`input_ids`, their `prompt`'s length, the `positions` with a target, and the `targets`.

    Each is made when it is asked for. Rollouts that do not fit the `context` are left out.
    """

    def __init__(
        self, rows: Sequence[Row], codec: Codec, card: VerifierCard, context: int = sys.maxsize
    ) -> None:
        self._card = card
        prompt_of = functools.cache(lambda question: array("i", codec.prompt(question)))
        self.prompts = [prompt_of(row["question"]) for row in outlines(rows)]
        lengths = np.fromiter((row["length"] for row in outlines(rows)), np.int64)
        lengths += np.fromiter(map(len, self.prompts), np.int64)
        kept = fitting(lengths, context)
        self.rows, self.lengths = Picked(rows, kept), lengths[kept]
        self.prompts = [self.prompts[index] for index in kept]

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(len(self))[index]]
        row, prompt, (low, high) = self.rows[index], self.prompts[index], self._card.score_range
        ends, labels = zip(*labelled_ends(row, self._card.kind), strict=True)
        return {
            "input_ids": [*prompt, *row["tokens"]],
            "prompt": len(prompt),
            "positions": [len(prompt) + end - 1 for end in ends],
            "targets": [low + (high - low) * label for label in labels],
        }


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
