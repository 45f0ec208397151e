"""Rollouts of one problem in one row, so that verifier training reads their prompt once."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from branchwise.engine.cache import why_not_cacheable
from branchwise.training.targets import collate

Example = dict[str, Any]
ROLLOUTS_A_ROW = 4  # more would save little, and leave a batch too few problems


def packing_pays(examples: Sequence[Example], backbone: Any) -> bool:
    """Where prompts are most of the tokens, and the model takes its mask as it is given."""
    stock = not (why_not_cacheable(backbone) or getattr(backbone.config, "sliding_window", None))
    return stock and sum(2 * one["prompt"] - len(one["input_ids"]) for one in examples) > 0


def by_prompt(examples: Sequence[Example]) -> list[list[int]]:
    alike = defaultdict(list)
    for index, example in enumerate(examples):
        alike[(*example["input_ids"][: example["prompt"]],)].append(index)
    size = ROLLOUTS_A_ROW
    return [own[at : at + size] for own in alike.values() for at in range(0, len(own), size)]


def collate_packed(examples: Sequence[Example]) -> dict[str, torch.Tensor]:
    """As `collate`, and `rows` says in which row each rollout lies."""
    batch, sequences = collate(examples), []
    rows = torch.empty(len(examples), dtype=torch.long)
    for row, unit in enumerate(by_prompt(examples)):
        prompt = examples[unit[0]]["prompt"]
        # A token, its position, and its rollout's number, which is 0 in the prompt.
        cells = [(token, at, 0) for at, token in enumerate(examples[unit[0]]["input_ids"][:prompt])]
        for number, index in enumerate(unit, 1):
            rows[index], positions = row, batch["positions"][index]
            positions[positions >= prompt] += len(cells) - prompt
            own = enumerate(examples[index]["input_ids"][prompt:], prompt)
            cells += [(token, at, number) for at, token in own]
        sequences.append(torch.tensor(cells))
    ids, position_ids, owners = pad_sequence(sequences, batch_first=True).unbind(-1)
    visible = ((owners[:, None] == owners[..., None]) | (owners[:, None] == 0)).tril()
    mask = torch.where(visible, 0.0, -torch.inf)[:, None]
    return batch | {"input_ids": ids, "position_ids": position_ids, "mask": mask, "rows": rows}
