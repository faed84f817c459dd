"""Running sums and sorting, as reductions over all pairs of an axis: no node scans or sorts."""

import math
from typing import Any

import torch

from hipserve.torch.lowering.creation import random
from hipserve.torch.lowering.indexing import gather
from hipserve.torch.lowering.table import Call, Refusal, lowers
from hipserve.torch.values import (
    Value,
    cast,
    concat,
    coordinates,
    full,
    narrow,
    reduce,
    reshape,
    unsqueeze,
    where,
    wide,
)

_LONGEST_AXIS = 8192
_MOST_ROUNDS = 16


def _pairs(x: Value, axis: int) -> tuple[Value, Value]:
    """The positions of each element, along `axis`, and of every other, along a new axis after it."""
    if x.dims[axis] > _LONGEST_AXIS:
        raise Refusal(f"its axis has {x.dims[axis]} elements; the limit is {_LONGEST_AXIS}")
    square = (*x.dims[: axis + 1], *x.dims[axis:])
    return coordinates(square, axis), coordinates(square, axis + 1)


@lowers("cumsum")
def running_sum(call: Call, x: Value, dim: int, **_: Any) -> Value:
    axis = dim % x.rank
    own, other = _pairs(x, axis)
    return reduce("ADD", where(other <= own, unsqueeze(cast(x, wide(call.dtype)), axis), 0), [axis + 1])


def _keys(x: Value, axis: int, descending: bool) -> tuple[Value, Value]:
    """What is compared, and a turn that settles ties: the position, or that plus the extent for one that comes late.

    NaN is compared as infinity, and its turn puts it beyond.
    """
    positions = coordinates(x.dims, axis)
    if not x.dtype.is_floating_point:
        return cast(x, torch.int64), positions
    is_late = x.eq(x) if descending else x.ne(x)
    return where(x.ne(x), math.inf, x), where(is_late, positions + x.dims[axis], positions)


def _order(x: Value, axis: int, descending: bool) -> Value:
    """An element's place is the number of those that come before it. Equal ones keep their order."""
    own, other = _pairs(x, axis)
    keys, turns = _keys(x, axis, descending)
    own_key, other_key = unsqueeze(keys, axis + 1), unsqueeze(keys, axis)
    beats = other_key > own_key if descending else other_key < own_key
    wins_tie = other_key.eq(own_key) & (unsqueeze(turns, axis) < unsqueeze(turns, axis + 1))
    places = reduce("ADD", cast(beats | wins_tie, torch.int32), [axis + 1])
    return reshape(reduce("ADD", where(places.eq(other), own, 0), [axis]), x.dims)


@lowers("sort")
def sort(call: Call, x: Value, dim: int = -1, descending: bool = False, stable: bool = False) -> tuple[Value, Value]:
    index = _order(x, dim % x.rank, descending)
    return gather(call, x, dim, index), index


@lowers("randperm")
def permutation(call: Call, count: int, **options: Any) -> Value:
    return _order(random(call, options.get("generator")), 0, False)


@lowers("topk")
def top(call: Call, x: Value, count: int, dim: int = -1, largest: bool = True, *_: Any) -> tuple[Value, Value]:
    axis = dim % x.rank
    index = (
        _best(x, axis, count, largest) if count <= _MOST_ROUNDS else narrow(_order(x, axis, largest), axis, 0, count)
    )
    return gather(call, x, axis, index), index


def _best(x: Value, axis: int, count: int, largest: bool) -> Value:
    """Finds the best of what is left, `count` times, on an axis of any length."""
    lowest, highest = (-math.inf, math.inf) if x.dtype.is_floating_point else (-(2**63), 2**63 - 1)
    mode, worst = ("MAX_OP", lowest) if largest else ("MIN_OP", highest)
    (keys, turns), extent, found = _keys(x, axis, largest), x.dims[axis], []
    is_left: Value = full((), True, torch.bool)
    for _ in range(count):
        best = reduce(mode, where(is_left, keys, worst), [axis])
        found.append(reduce("MIN_OP", where(is_left & keys.eq(best), turns, 2 * extent), [axis]))
        is_left &= turns.ne(found[-1])
    chosen = concat(found, axis)
    return where(chosen < extent, chosen, chosen - extent)
