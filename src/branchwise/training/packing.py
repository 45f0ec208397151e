"""Reading once, in training, what several examples begin with.

For a verifier, rollouts of one problem share a row. For a policy, the examples of a batch share the
opening of their prompts, such as instructions and worked examples.
"""

import itertools
from array import array
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.functional import pad
from torch.nn.utils.rnn import pad_sequence
from transformers import DynamicCache

from branchwise.engine.survey import position_switch
from branchwise.training.examples import IGNORED
from branchwise.training.targets import ValueExamples, collate

Example = dict[str, Any]
MASKED = ("gpt2", "llama", "mistral", "qwen2", "qwen3")  # are known to take any mask
ROLLOUTS_A_ROW = 4  # more would save little, and leave a batch too few problems
LEAST_OPENING = 64  # tokens; a shorter one does not pay for a pass of its own


def packing_pays(examples: ValueExamples, backbone: Any) -> bool:
    """Where prompts are most of the tokens, and the model takes its mask as it is given."""
    mostly_prompts = 2 * sum(map(len, examples.prompts)) > examples.lengths.sum()
    return _is_plain(backbone) and bool(mostly_prompts)


def _is_plain(model: Any) -> bool:
    config = model.config
    stock = config.model_type in MASKED and not getattr(config, "sliding_window", None)
    return stock and not position_switch(model)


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


def common_opening(examples: Sequence[Example]) -> list[int]:
    """The tokens that all prompts begin with.

    Each example keeps a token of its prompt, from which the first of its solution is predicted.
    """
    columns = zip(*(one["input_ids"] for one in examples), strict=False)
    shared = [own[0] for own in itertools.takewhile(lambda own: len({*own}) == 1, columns)]
    return shared[: min(one["labels"].count(IGNORED) for one in examples) - 1]


def split_opening(examples: list[Example], model: Any) -> tuple[list[int], list[Example]]:
    """The prompts' common opening, where it pays to share it, and what is left."""
    opening = common_opening(examples)
    if len(opening) < LEAST_OPENING or not _is_plain(model):
        return [], examples
    return opening, [{key: own[len(opening) :] for key, own in one.items()} for one in examples]


@contextmanager
def opening_with(model: Any, opening: Sequence[int]) -> Iterator[None]:
    """Every row of a batch continues `opening`, which is forwarded once and gets its gradient."""

    def prepend(backbone: Any, args: Any, batch: dict[str, Any]) -> Any:
        ids, cache = args[0] if args else batch["input_ids"], DynamicCache(config=backbone.config)
        backbone.forward(input_ids=ids.new_tensor([opening]), cache=cache, use_cache=True)
        cache.batch_repeat_interleave(len(ids))
        mask = pad(batch["attention_mask"], (len(opening), 0), value=1)
        return args, batch | {"cache": cache, "attention_mask": mask}

    with model.base_model.register_forward_pre_hook(prepend, with_kwargs=True):
        yield
