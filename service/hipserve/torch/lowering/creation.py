"""Tensors that take only their shape from their arguments: uniform ones, and random ones."""

import math
from typing import Any

import torch

from hipserve.graph import Random
from hipserve.torch.lowering.table import Call, Refusal, lowers
from hipserve.torch.values import Operand, Value, cast, expand, full, node, pointwise, where

_ZEROS = ("zeros", "zeros_like", "new_zeros", "zero", "empty", "empty_like", "new_empty", "empty_strided")
_EMPTY = ("new_empty_strided", "empty_permuted")
_ONES = ("ones", "ones_like", "new_ones")
_FULL = ("full", "full_like", "new_full", "fill")

# Lowering these beats evaluating them, which would fill the client's memory.
UNIFORM = frozenset({*_ZEROS, *_EMPTY, *_ONES, *_FULL})


@lowers(*_ZEROS, *_EMPTY)
def zeros(call: Call, *_: Any, **__: Any) -> Value:
    return full(call.dims, 0, call.dtype)


@lowers(*_ONES)
def ones(call: Call, *_: Any, **__: Any) -> Value:
    return full(call.dims, 1, call.dtype)


@lowers(*_FULL)
def filled(call: Call, *arguments: Any, **_: Any) -> Value:
    number = arguments[-1]
    return expand(number, call.dims) if isinstance(number, Value) else full(call.dims, number, call.dtype)


def random(call: Call, generator: Any = None, dtype: torch.dtype = torch.float32) -> Value:
    if generator is not None:
        raise Refusal("it has a generator of its own; leave that out, and the seed of the run decides")
    return node(Random, {"y": (call.dims, dtype)}, seed=call.seed())[0]


@lowers("rand", "rand_like")
def rand(call: Call, *_: Any, generator: Any = None, **__: Any) -> Value:
    return random(call, generator, call.dtype)


@lowers("uniform")
def uniform(call: Call, x: Value, low: float = 0, high: float = 1, generator: Any = None) -> Value:
    return random(call, generator, call.dtype) * (high - low) + low


@lowers("randn", "randn_like")
def randn(call: Call, *_: Any, generator: Any = None, **__: Any) -> Value:
    """The Box-Muller transform."""
    radius = pointwise("SQRT", pointwise("LOG", 1 - random(call, generator)) * -2)
    return radius * pointwise("SIN", random(call) * math.tau)


@lowers("normal_functional")
def normal(call: Call, x: Value, mean: float = 0, std: float = 1, generator: Any = None) -> Value:
    return randn(call, generator=generator) * std + mean


@lowers("randint")
def random_integers(call: Call, *arguments: Any, generator: Any = None, **_: Any) -> Value:
    """The remainder of 48 random bits."""
    low, high = (0, *arguments[:-1])[-2:]
    if not 0 < high - low <= 2**32:
        raise Refusal(f"it draws from {high - low} numbers; there must be from 1 to 2**32")
    upper, lower = (cast(random(call, generator) * 2**24, torch.int64) for _ in range(2))
    bits = upper * 2**24 + lower
    return bits - pointwise("DIV", bits, high - low, dtype=torch.int64) * (high - low) + low


@lowers("bernoulli")
def bernoulli(call: Call, x: Value, p: Operand | None = None, generator: Any = None) -> Value:
    return random(call, generator) < (x if p is None else p)


@lowers("native_dropout")
def dropout(call: Call, x: Value, p: float, train: bool | None) -> tuple[Value, Value]:
    if train is False:
        return x, full(x.dims, True, torch.bool)
    kept = random(call) >= p
    return dropout_backward(call, x, kept, 1 / (1 - p) if p < 1 else 0), kept


@lowers("native_dropout_backward")
def dropout_backward(call: Call, gradient: Value, kept: Value, scale: float) -> Value:
    return pointwise("MUL", gradient, where(kept, float(scale), 0.0), dtype=call.dtype)
