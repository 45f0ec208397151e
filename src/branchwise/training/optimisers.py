"""Muon for the hidden matrices with AdamW for the rest, as one optimiser."""

import math
from collections import defaultdict
from typing import Any

import torch
from torch import nn

NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5
MOMENTUM = 0.95


class Muon(torch.optim.Optimizer):
    """`torch.optim.Muon` with AdamW's update size, but in the weights' own precision.

    torch's always works in bfloat16, which most CPUs emulate at a fraction of their speed.
    """

    def __init__(self, groups: list[dict[str, Any]]) -> None:
        super().__init__(groups, {})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            by_shape = defaultdict(list)
            for weight in group["params"]:
                if weight.grad is not None:
                    by_shape[weight.shape].append(weight)
            for shape, weights in by_shape.items():
                updates = orthogonalised(torch.stack([self._nesterov(w) for w in weights]))
                size = 0.2 * group["lr"] * math.sqrt(max(shape))
                for weight, update in zip(weights, updates, strict=True):
                    weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=size)

    def _nesterov(self, weight: Any) -> torch.Tensor:
        state = self.state[weight]
        if not state:
            state["momentum"] = torch.zeros_like(weight)
        return torch.lerp(weight.grad, state["momentum"].lerp_(weight.grad, 1 - MOMENTUM), MOMENTUM)


def orthogonalised(matrices: torch.Tensor) -> torch.Tensor:
    """Each of a stack of matrices, with its singular values moved close to 1."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalised(matrices.mT).mT
    a, b, c = NEWTON_SCHULZ
    x = matrices / torch.linalg.matrix_norm(matrices, keepdim=True).clamp(min=1e-7)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class MuonWithAdamW(torch.optim.Optimizer):
    """Both share their parameter groups with this one, so a scheduler moves them all."""

    def __init__(self, model: nn.Module, groups: list[dict[str, Any]]) -> None:
        # Muon suits matrices between hidden layers: not embeddings, heads, biases or norms.
        stacks = (module for module in model.modules() if isinstance(module, nn.ModuleList))
        hidden = {p for stack in stacks for p in stack.parameters() if p.ndim == 2}
        matrices = [g | {"params": [p for p in g["params"] if p in hidden]} for g in groups]
        others = [g | {"params": [p for p in g["params"] if p not in hidden]} for g in groups]
        self.parts: list[torch.optim.Optimizer] = [
            Muon(matrices),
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
