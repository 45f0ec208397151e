"""LoRA adapters that are merged into each weight only when it is read.

A model that is rounded to int8 block by block then never holds all its weights in float32.
"""

import math
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch.nn.utils import parametrize

from branchwise.models.loading import adapter_config, explained, model_folder

WEIGHTS, PREFIX = "adapter_model.safetensors", "base_model.model."
DOWN, UP = ".lora_A.weight", ".lora_B.weight"
# All else in a configuration has to be unset or off, as it might change what the weights mean.
UNDERSTOOD = {
    *("peft_type", "peft_version", "task_type", "base_model_name_or_path", "revision"),
    *("r", "lora_alpha", "use_rslora", "lora_dropout", "init_lora_weights", "inference_mode"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("megatron_core", "qalora_group_size"),
}


class _Merged(torch.nn.Module):
    def __init__(self, down: torch.Tensor, up: torch.Tensor, scale: float) -> None:
        super().__init__()
        self._down, self._up, self._scale = down.float(), up.float(), scale

    def forward(self, weight: torch.Tensor) -> torch.Tensor:
        return (self._up @ self._down).mul_(self._scale).add_(weight)


def is_plain_lora(adapter: str | Path) -> bool:
    """Whether it only adds a product to linear layers in the blocks of a policy."""
    config = adapter_config(adapter) or {}
    kind = config.get("peft_type"), config.get("task_type"), config.get("init_lora_weights")
    if kind != ("LORA", "CAUSAL_LM", True) or any(map(config.get, config.keys() - UNDERSTOOD)):
        return False
    if not (file := model_folder(adapter) / WEIGHTS).is_file():
        return False
    with explained(adapter), safe_open(file, "pt") as tensors:
        names = tensors.keys()
    return all(n.startswith(f"{PREFIX}model.layers.") and n.endswith((DOWN, UP)) for n in names)


def merge_when_read(model: Any, adapter: str | Path) -> None:
    config = adapter_config(adapter) or {}
    rank = math.sqrt(config["r"]) if config.get("use_rslora") else config["r"]
    with safe_open(model_folder(adapter) / WEIGHTS, "pt") as tensors:
        names = tensors.keys()
        for name in (name.removesuffix(DOWN) for name in names if name.endswith(DOWN)):
            down, up = (tensors.get_tensor(name + part) for part in (DOWN, UP))
            merged = _Merged(down, up, config["lora_alpha"] / rank)
            layer = model.get_submodule(name.removeprefix(PREFIX))
            parametrize.register_parametrization(layer, "weight", merged, unsafe=True)
