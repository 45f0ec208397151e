"""Matrices that stand in for a model's linear layers, in whatever form multiplies fastest."""

import ctypes
import functools
import mmap
import sys
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.parametrize import is_parametrized, type_before_parametrizations
from transformers.pytorch_utils import Conv1D


class Matrix(ABC):
    """For inference only. It is given its weights as (outputs, inputs)."""

    bias: torch.Tensor | None

    @abstractmethod
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None: ...

    @classmethod
    def joined(cls, weights: Sequence[torch.Tensor], bias: torch.Tensor | None) -> "Matrix":
        """With the outputs of all these."""
        return cls(torch.cat([*weights]) if weights[1:] else weights[0], bias)

    @abstractmethod
    def __call__(self, x: torch.Tensor) -> torch.Tensor: ...

    @abstractmethod
    def dense(self) -> torch.Tensor:
        """The weights that it multiplies by."""


class PlainMatrix(Matrix):
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(x, self.weight, self.bias)

    def dense(self) -> torch.Tensor:
        return self.weight.to_dense()


class MatrixLayer(torch.nn.Module):
    """Stands in for a linear layer, whose outputs are some of a matrix's."""

    def __init__(self, matrix: Matrix, outputs: slice, is_transposed: bool) -> None:
        super().__init__()
        self.matrix, self._outputs, self._is_transposed = matrix, outputs, is_transposed

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.matrix(x)[..., self._outputs]

    @functools.cached_property
    def weight(self) -> torch.Tensor:
        """A copy, made when it is first asked for. Mamba asks in every pass."""
        return self._dense()

    def _dense(self) -> torch.Tensor:
        weight = self.matrix.dense()[self._outputs]
        return (weight.T if self._is_transposed else weight).clone(
            memory_format=torch.contiguous_format
        )

    @property
    def bias(self) -> torch.Tensor | None:
        return None if self.matrix.bias is None else self.matrix.bias[self._outputs]

    def _save_to_state_dict(self, destination: Any, prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self._dense()
        if self.bias is not None:
            destination[f"{prefix}bias"] = self.bias.clone()


def is_linear(module: torch.nn.Module) -> bool:
    # A forward of its own is the hook of a device map.
    kind = type_before_parametrizations(module)
    return kind in (torch.nn.Linear, Conv1D) and "forward" not in vars(module)


def replace_layers(parent: Any, names: Sequence[str], kind: type[Matrix]) -> Matrix:
    """Turn linear layers that have the same input into one matrix."""
    layers = [getattr(parent, name) for name in names]
    is_transposed = type(layers[0]) is Conv1D
    weights = [(one.weight.T if is_transposed else one.weight).detach() for one in layers]
    bias = None if layers[0].bias is None else torch.cat([one.bias.detach() for one in layers])
    matrix, start = kind.joined(weights, bias), 0
    for name, layer, weight in zip(names, layers, weights, strict=True):
        setattr(parent, name, MatrixLayer(matrix, slice(start, start + len(weight)), is_transposed))
        start += len(weight)
        stored = layer.parametrizations.weight.original if is_parametrized(layer) else weight
        # PEFT merges adapters in float32 and in place, and a tied weight would lose that.
        if not isinstance(matrix, PlainMatrix) and stored.dtype != torch.float32:
            forget_pages(stored)
    return matrix


def forget_pages(weight: torch.Tensor) -> None:
    """Give back a weight's pages of a mapped file, which stay as long as any of its weights."""
    is_mapped = weight.is_contiguous() and not weight.untyped_storage().resizable()
    if is_mapped and sys.platform == "linux":
        start, end = weight.data_ptr(), weight.data_ptr() + weight.nbytes
        start += -start % mmap.PAGESIZE
        size = max(end - end % mmap.PAGESIZE - start, 0)
        ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(size), mmap.MADV_DONTNEED)
