"""What a lowering is."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from hipserve.torch.values import Dims, Shape, Value

LOWERINGS: dict[str, Callable[..., Any]] = {}


class Refusal(Exception):
    """Why an op cannot be lowered. The tracer adds which op, and in which module."""


class Call(NamedTuple):
    out: Any  # what PyTorch returns, as tensors without data
    seed: Callable[[], Value]  # draws a seed that is new in every run
    overwrite: Callable[[int, Value], None]  # gives the argument at a position a new value

    @property
    def first(self) -> torch.Tensor:
        return self.out if isinstance(self.out, torch.Tensor) else self.out[0]

    @property
    def dims(self) -> Dims:
        return tuple(self.first.shape)

    @property
    def dtype(self) -> torch.dtype:
        return self.first.dtype

    @property
    def shape(self) -> Shape:
        return self.dims, self.dtype


def lowers[Lowering: Callable[..., Any]](*names: str) -> Callable[[Lowering], Lowering]:
    """Registers a function for every overload of these ops.

    It gets a `Call`, then the op's arguments with values for tensors. It returns a value for each result, which the
    tracer casts and reshapes as PyTorch has it, or NotImplemented to ask for the decomposition.
    """

    def register(lowering: Lowering) -> Lowering:
        LOWERINGS.update(dict.fromkeys(names, lowering))
        return lowering

    return register
