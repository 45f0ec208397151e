"""Worked solutions as training examples, and the policy folders that training leaves."""

import functools
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from transformers.utils import logging

from branchwise.errors import InputError
from branchwise.files import fingerprint
from branchwise.models.cards import PolicyCard
from branchwise.models.loading import save_weights
from branchwise.progress import notice
from branchwise.runtime.shards import training_rank
from branchwise.tasks.format import Codec
from branchwise.tasks.problem import Problem

IGNORED = -100  # the label of a position that has no loss


def imitation_examples(
    problems: Sequence[Problem], codec: Codec, context: int
) -> list[dict[str, list[int]]]:
    """`input_ids` and `labels` for each worked solution. Only the solution has a loss."""
    prompt_of = functools.lru_cache(maxsize=4096)(codec.prompt)
    examples = []
    for problem in problems:
        prompt = prompt_of(problem.question)
        for solution in map(codec.solution, problem.solutions):
            labels = [IGNORED] * len(prompt) + solution
            examples.append({"input_ids": prompt + solution, "labels": labels})
    return [examples[at] for at in fitting([len(one["input_ids"]) for one in examples], context)]


def fitting(lengths: Sequence[int] | np.ndarray, context: int) -> np.ndarray:
    """The indices of the examples to keep. To cut an overlong one would remove its answer."""
    kept = np.flatnonzero(np.asarray(lengths) <= context)
    if not len(kept):
        raise InputError(f"no training example fits the model's context of {context} tokens")
    if len(kept) < len(lengths):
        notice(f"dropped {len(lengths) - len(kept)} examples of over {context} tokens")
    return kept


def save_policy(
    model: Any, tokenizer: Any, folder: Path, task: dict[str, Any], identity: str | None = None
) -> None:
    if training_rank():  # the first process saves for all
        return
    logging.disable_progress_bar()
    save_weights(model, folder)
    tokenizer.save_pretrained(folder)
    identity = identity or fingerprint(*sorted(folder.glob("*.safetensors")))
    PolicyCard(task=task, identity=identity).save(folder)


def held_out(questions: Iterable[str], seed: int, what: str) -> set[str]:
    """A tenth of the distinct questions, on which to measure a model of pairs."""
    if len(distinct := sorted({*questions})) < 2:
        raise InputError(f"{what}: pairs from two training problems at least are needed")
    return {*random.Random(seed).sample(distinct, max(1, len(distinct) // 10))}
