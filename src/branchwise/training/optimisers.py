"""Muon for the hidden matrices with AdamW for the rest, as one optimiser."""

from typing import Any

import torch
from torch import nn


class MuonWithAdamW(torch.optim.Optimizer):
    """Both share their parameter groups with this one, so a scheduler moves them all."""

    def __init__(self, model: nn.Module, groups: list[dict[str, Any]]) -> None:
        # Muon suits matrices between hidden layers: not embeddings, heads, biases or norms.
        stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
        hidden = {p for stack in stacks for p in stack.parameters() if p.ndim == 2}
        matrices = [g | {"params": [p for p in g["params"] if p in hidden]} for g in groups]
        others = [g | {"params": [p for p in g["params"] if p not in hidden]} for g in groups]
        self.parts: list[torch.optim.Optimizer] = [
            torch.optim.Muon(matrices, adjust_lr_fn="match_rms_adamw"),
            torch.optim.AdamW(
                [group | {"weight_decay": 0.0} for group in others], betas=(0.9, 0.98), fused=True
            ),
        ]
        super().__init__([group for part in self.parts for group in part.param_groups], {})

    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for part in self.parts:
            part.step()

    def state_dict(self) -> dict[str, Any]:
        return {"parts": [part.state_dict() for part in self.parts]}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for part, state in zip(self.parts, state_dict["parts"], strict=True):
            part.load_state_dict(state)
        self.param_groups = [group for part in self.parts for group in part.param_groups]
