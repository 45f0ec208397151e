"""Rollouts of one problem in one row, so that verifier training reads their prompt once."""

from array import array
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import pad_sequence

from branchwise.engine.survey import position_switch
from branchwise.training.targets import ValueExamples, collate

Example = dict[str, Any]
MASKED = ("gpt2", "llama", "mistral", "qwen2", "qwen3")  # are known to take any mask
ROLLOUTS_A_ROW = 4  # more would save little, and leave a batch too few problems


def packing_pays(examples: ValueExamples, backbone: Any) -> bool:
    """Where prompts are most of the tokens, and the model takes its mask as it is given."""
    config = backbone.config
    stock = config.model_type in MASKED and not getattr(config, "sliding_window", None)
    stock = stock and not position_switch(backbone)
    return stock and bool(2 * sum(map(len, examples.prompts)) > examples.lengths.sum())


def by_prompt(prompts: Iterable[Sequence[int]]) -> list[list[int]]:
    alike = defaultdict(list)
    for index, prompt in enumerate(prompts):
        alike[array("i", prompt).tobytes()].append(index)
    size = ROLLOUTS_A_ROW
    return [own[at : at + size] for own in alike.values() for at in range(0, len(own), size)]


def collate_packed(examples: Sequence[Example]) -> dict[str, torch.Tensor]:
    """As `collate`, and `rows` says in which row each rollout lies."""
    batch, sequences = collate(examples), []
    rows = torch.empty(len(examples), dtype=torch.long)
    for row, unit in enumerate(by_prompt(one["input_ids"][: one["prompt"]] for one in examples)):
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
