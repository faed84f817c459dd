"""Reductions."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch

from hipserve.torch.lowering.table import Call, lowers
from hipserve.torch.values import Value, cast, coordinates, pointwise, reduce, reshape, where

Axes = int | Sequence[int] | None

_MODES = {"sum": "ADD", "mean": "AVG", "prod": "MUL", "amax": "MAX_OP", "amin": "MIN_OP"}
_NORMS = {1: "NORM1", 2: "NORM2"}


def _axes(x: Value, dim: Axes) -> Iterable[int]:
    return [dim] if isinstance(dim, int) else dim or range(x.rank)


def _reduce(mode: str, call: Call, x: Value, dim: Axes = None, keepdim: bool = False, **_: Any) -> Value:
    if not (x.dtype.is_floating_point and call.dtype.is_floating_point):
        x = cast(x, call.dtype)
    return reduce(mode, x, _axes(x, dim), call.dtype)


def _truth(mode: str, call: Call, x: Value, dim: Axes = None, keepdim: bool = False) -> Value:
    return reduce(mode, cast(cast(x, torch.bool), torch.int32), _axes(x, dim))


def _extreme(mode: str, call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Any:
    if dim is None:
        return reduce(mode, x, range(x.rank), x.dtype)
    best, axis = reduce(mode, x, [dim], x.dtype), dim % x.rank
    candidates = where(x.eq(best) | x.ne(x), coordinates(x.dims, axis), x.dims[axis])
    return best, reduce("MIN_OP", candidates, [axis])


def _position(mode: str, call: Call, x: Value, dim: int | None = None, keepdim: bool = False) -> Value:
    return _extreme(mode, call, reshape(x, [x.size]) if dim is None else x, dim or 0)[1]


for _name, _mode in _MODES.items():
    lowers(_name)(partial(_reduce, _mode))
for _mode, _logical, _name in (("MAX_OP", "any", "max"), ("MIN_OP", "all", "min")):
    lowers(_logical)(partial(_truth, _mode))
    lowers(_name)(partial(_extreme, _mode))
    lowers(f"arg{_name}")(partial(_position, _mode))


@lowers("var_mean")
def variance_and_mean(
    call: Call, x: Value, dim: Axes = None, *, correction: float | None = None, keepdim: bool = False
) -> tuple[Value, Value]:
    mean = reduce("AVG", x, _axes(x, dim))
    centered, freedom = x - mean, x.size // mean.size - (1 if correction is None else correction)
    return reduce("ADD", centered * centered, _axes(x, dim)) / float(max(freedom, 0)), mean


@lowers("var")
def variance(call: Call, *arguments: Any, **options: Any) -> Value:
    return variance_and_mean(call, *arguments, **options)[0]


@lowers("linalg_vector_norm")
def vector_norm(call: Call, x: Value, ord: float = 2, dim: Axes = None, keepdim: bool = False, **_: Any) -> Any:
    if ord == math.inf:
        return reduce("MAX_OP", pointwise("ABS", x), _axes(x, dim))
    return reduce(_NORMS[int(ord)], x, _axes(x, dim), call.dtype) if ord in _NORMS else NotImplemented
