"""Worked solutions as training examples, and the policy folders that training leaves."""

import functools
import random
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from branchwise.errors import InputError
from branchwise.files import fingerprint
from branchwise.models.cards import PolicyCard
from branchwise.progress import notice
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
    return that_fit(examples, context)


def that_fit(examples: list[dict[str, Any]], context: int) -> list[dict[str, Any]]:
    """Overlong examples are dropped whole: cutting one would remove its answer."""
    kept = [example for example in examples if len(example["input_ids"]) <= context]
    if not kept:
        raise InputError(f"no training example fits the model's context of {context} tokens")
    if len(kept) < len(examples):
        notice(f"dropped {len(examples) - len(kept)} examples of over {context} tokens")
    return kept


def save_policy(
    model: Any, tokenizer: Any, folder: Path, task: dict[str, Any], identity: str | None = None
) -> None:
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    identity = identity or fingerprint(*sorted(folder.glob("*.safetensors")))
    PolicyCard(task=task, identity=identity).save(folder)


def held_out(questions: Iterable[str], seed: int, what: str) -> set[str]:
    """A tenth of the distinct questions, on which to measure a model of pairs."""
    if len(distinct := sorted({*questions})) < 2:
        raise InputError(f"{what}: pairs from two training problems at least are needed")
    return {*random.Random(seed).sample(distinct, max(1, len(distinct) // 10))}
