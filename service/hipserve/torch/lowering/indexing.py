"""Ops that move elements: joins, padding, lookups and their gradients."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from hipserve.graph import Gather, ScatterAdd, row_major
from hipserve.torch import values
from hipserve.torch.lowering.table import Call, Refusal, lowers
from hipserve.torch.values import (
    Constant,
    Dims,
    Operand,
    Value,
    broadcast,
    cast,
    compact,
    concat,
    constant,
    coordinates,
    expand,
    full,
    narrow,
    node,
    paste,
    permute,
    pointwise,
    reshape,
    unsqueeze,
    unwidened,
    where,
    with_extent,
)


def take(x: Value, rows: Value, axis: int = 0) -> Value:
    """With the rows flattened."""
    source = unwidened(x)
    shape = with_extent(x.dims, axis, rows.size), source.dtype
    return cast(node(Gather, {"y": shape}, x=source, index=reshape(rows, [rows.size]), axis=axis)[0], x.dtype)


def spread(updates: Value, rows: Value, dims: Dims, axis: int = 0) -> Value:
    """The gradient of `take`."""
    updates, rows = reshape(updates, with_extent(dims, axis, rows.size)), reshape(rows, [rows.size])
    return node(ScatterAdd, {"y": (dims, updates.dtype)}, updates=updates, index=rows, axis=axis)[0]


def assign(x: Value, positions: torch.Tensor, new: Value) -> Value:
    """x with the elements at known row-major positions replaced."""
    sources = torch.arange(x.size)
    sources[positions.reshape(-1)] = torch.arange(x.size, x.size + new.size)
    return reshape(take(concat([reshape(x, [x.size]), reshape(new, [new.size])], 0), constant(sources)), x.dims)


def _not_negative(index: Value, extent: int) -> Value:
    """The service would count a negative index from the end, where PyTorch refuses it. It refuses `extent` too."""
    return where(index < 0, extent, cast(index, torch.int64))


@lowers("cat")
def join(call: Call, parts: Sequence[Value], dim: int = 0) -> Value:
    return concat([cast(part, call.dtype) for part in parts if part.size], dim % len(call.dims))


@lowers("slice_scatter")
def slice_scatter(
    call: Call, x: Value, patch: Value, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Value:
    axis = dim % x.rank
    if not patch.size:
        return x
    rows, patch = range(x.dims[axis])[start:end:step], cast(patch, x.dtype)
    if step == 1:
        return paste(x, patch, with_extent((0,) * x.rank, axis, rows.start))
    sources = torch.full((x.dims[axis],), -1)
    sources[start:end:step] = torch.arange(len(rows))
    is_patched = constant((sources >= 0).view(coordinates(x.dims, axis).dims))
    return where(is_patched, take(patch, constant(sources), axis), x, x.dtype)


@lowers("select_scatter")
def select_scatter(call: Call, x: Value, patch: Value, dim: int, index: int) -> Value:
    axis = dim % x.rank
    return where(
        coordinates(x.dims, axis).eq(index % x.dims[axis]), reshape(patch, with_extent(x.dims, axis, 1)), x, x.dtype
    )


@lowers("constant_pad_nd")
def pad(call: Call, x: Value, widths: Sequence[int], number: float = 0) -> Value:
    corner = [0] * x.rank
    for axis, before, after in zip(reversed(range(x.rank)), widths[::2], widths[1::2], strict=False):
        x = narrow(x, axis, max(-before, 0), x.dims[axis] + min(before, 0) + min(after, 0))
        corner[axis] = max(before, 0)
    return paste(full(call.dims, number, x.dtype), x, corner)


@lowers("replication_pad1d_backward", "replication_pad2d_backward", "replication_pad3d_backward")
def replication_backward(call: Call, gradient: Value, x: Value, widths: Sequence[int]) -> Value:
    for axis, before in zip(reversed(range(x.rank)), widths[::2], strict=False):
        rows = (torch.arange(gradient.dims[axis]) - before).clamp(0, x.dims[axis] - 1)
        gradient = spread(gradient, constant(rows), with_extent(gradient.dims, axis, x.dims[axis]), axis)
    return gradient


@lowers("flip")
def flip(call: Call, x: Value, dims: Sequence[int]) -> Value:
    for dim in dims:
        x = take(x, constant(torch.arange(x.dims[dim]).flip(0)), dim % x.rank)
    return x


@lowers("roll")
def roll(call: Call, x: Value, shifts: Sequence[int], dims: Sequence[int] = ()) -> Value:
    x = x if dims else reshape(x, [x.size])
    for shift, dim in zip(shifts, dims or [0], strict=True):
        x = take(x, constant(torch.arange(x.dims[dim]).roll(shift)), dim % x.rank)
    return x


@lowers("embedding")
def embedding(call: Call, table: Value, index: Value, padding: int = -1, by_frequency: bool = False, *_: Any) -> Value:
    return take(table, _not_negative(index, table.dims[0]))


@lowers("embedding_dense_backward")
def embedding_backward(call: Call, gradient: Value, index: Value, rows: int, padding: int, by_frequency: bool) -> Any:
    if by_frequency:
        return NotImplemented
    if padding >= 0:
        gradient = where(reshape(index, (*index.dims, 1)).eq(padding), 0, gradient)
    return spread(gradient, index, call.dims)


@lowers("_embedding_bag", "_embedding_bag_forward_only")
def embedding_bag(*_: Any) -> Value:
    raise Refusal('it is lowered through nn.functional.embedding_bag, for the modes "sum" and "mean"')


@lowers("index_select")
def index_select(call: Call, x: Value, dim: int, index: Value) -> Value:
    return take(x, _not_negative(index, x.dims[dim]), dim % x.rank)


@lowers("index_add")
def index_add(call: Call, x: Value, dim: int, index: Value, updates: Value, alpha: float = 1) -> Value:
    return x + spread(updates, _not_negative(index, x.dims[dim]), x.dims, dim % x.rank) * alpha


def _positions(x: Value, dim: int, index: Value) -> Value:
    """The row-major positions in x that `gather` and `scatter` mean. A bad index lands past the end."""
    axis, strides, index = dim % x.rank, row_major(x.dims), cast(index, torch.int64)
    others = [coordinates(index.dims, each).data * strides[each] for each in range(x.rank) if each != axis]
    position = index * strides[axis] + constant(sum(others, torch.tensor(0)))
    return where((index >= 0) & (index < x.dims[axis]), position, x.size)


def _leading(updates: Value, dims: Dims) -> Value:
    for axis, extent in enumerate(dims):
        updates = narrow(updates, axis, 0, extent)
    return updates


@lowers("gather")
def gather(call: Call, x: Value, dim: int, index: Value, sparse_grad: bool = False) -> Value:
    return take(reshape(x, [x.size]), _positions(x, dim, index))


def _hits(x: Value, axis: int, index: Value) -> Value:
    """Where in x an index of one element for each row points. A lookup refuses one that is out of range."""
    rows = constant(torch.arange(x.dims[axis], dtype=torch.int32))
    checked = reshape(take(rows, _not_negative(index, rows.size)), index.dims)
    return checked.eq(cast(coordinates(x.dims, axis), torch.int32))


@lowers("scatter_add")
def scatter_add(call: Call, x: Value, dim: int, index: Value, updates: Value) -> Value:
    if not index.size:
        return x
    axis, updates = dim % x.rank, _leading(updates, index.dims)
    if index.dims == with_extent(x.dims, axis, 1):  # as in the gradient of picking a label's score
        return where(_hits(x, axis, index), updates, 0, x.dtype) + x
    return x + reshape(spread(updates, _positions(x, dim, index), (x.size,)), x.dims)


@lowers("scatter")
def scatter(call: Call, x: Value, dim: int, index: Value, new: Operand, reduce: str | None = None) -> Value:
    if not index.size:
        return x
    axis = dim % x.rank
    if reduce or with_extent(index.dims, axis, 1) != with_extent(x.dims, axis, 1):
        raise Refusal("it is lowered for indices in every row and no `reduce`; scatter_add takes any")
    new = _leading(new, index.dims) if isinstance(new, Value) else full(index.dims, new, x.dtype)
    if index.dims[axis] == 1:
        return where(_hits(x, axis, index), new, x, x.dtype)
    columns = unsqueeze(index, axis + 1)
    writers = where(_hits(unsqueeze(x, axis), axis + 1, columns), coordinates(columns.dims, axis), -1)
    last = reshape(values.reduce("MAX_OP", writers, [axis]), x.dims)
    return where(last >= 0, reshape(gather(call, new, axis, pointwise("MAX_OP", last, 0)), x.dims), x, x.dtype)


class _Indexing:
    """NumPy's advanced indexing, as rows of one axis into which the indexed axes are merged."""

    def __init__(self, x: Value, indices: Sequence[Value | None]) -> None:
        given = {axis: index for axis, index in enumerate(indices) if index is not None}
        if any(index.dtype in (torch.bool, torch.uint8) for index in given.values()):
            raise Refusal("it is indexed by a mask; use torch.where or masked_fill")
        axes = list(given)
        self.axis = axes[0] if axes[-1] - axes[0] < len(axes) else 0
        others = [axis for axis in range(x.rank) if axis not in given]
        self.order = [*others[: self.axis], *axes, *others[self.axis :]]
        extents, kept = [x.dims[axis] for axis in axes], [x.dims[axis] for axis in others]
        self.merged = (*kept[: self.axis], math.prod(extents), *kept[self.axis :])
        self.rows = _merge(list(given.values()), extents)
        self.picked = (*kept[: self.axis], *self.rows.dims, *kept[self.axis :])


def _merge(indices: list[Value], extents: list[int]) -> Value:
    rows = constant(torch.arange(math.prod(extents)).view(extents))
    if all(isinstance(index, Constant) for index in indices):
        return constant(rows.data[tuple(index.data for index in indices)])  # type: ignore[attr-defined]
    if len(indices) == 1:
        return indices[0]
    merged: Value = full(broadcast(*(index.dims for index in indices)), 0, torch.int64)
    for index, extent in zip(indices, extents, strict=True):
        merged = merged * extent + reshape(take(constant(torch.arange(extent)), index), index.dims)  # checks and wraps
    return merged


@lowers("index", "_unsafe_index")
def index(call: Call, x: Value, indices: Sequence[Value | None]) -> Value:
    at = _Indexing(x, indices)
    return take(reshape(permute(x, at.order), at.merged), at.rows, at.axis)


@lowers("index_put", "_unsafe_index_put", "_index_put_impl")
def index_put(
    call: Call, x: Value, indices: Sequence[Value | None], new: Value, accumulate: bool = False, unsafe: bool = False
) -> Value:
    mask, *others = indices
    if mask and mask.dtype is torch.bool and not others and new.size == 1 and not accumulate:
        return where(reshape(mask, mask.dims + (1,) * (x.rank - mask.rank)), reshape(new, ()), x, x.dtype)
    at = _Indexing(x, indices)
    moved, new = permute(x, at.order), expand(reshape(new, new.dims[-len(at.picked) :]), at.picked)
    if accumulate:
        moved += reshape(spread(new, at.rows, at.merged, at.axis), moved.dims)
    elif isinstance(at.rows, Constant):
        positions = torch.arange(x.size).view(at.merged).index_select(at.axis, at.rows.data.reshape(-1))
        moved = assign(moved, positions, cast(new, x.dtype))
    elif (number := compact(new)).size == 1:
        marks = spread(full([at.rows.size], 1, torch.int32), at.rows, (at.merged[at.axis],))
        is_marked = reshape(marks, coordinates(at.merged, at.axis).dims) > 0
        moved = reshape(where(is_marked, reshape(number, ()), reshape(moved, at.merged), x.dtype), moved.dims)
    else:
        raise Refusal(
            "it assigns several values at positions that depend on the data; use torch.where or accumulate=True"
        )
    return permute(moved, [at.order.index(axis) for axis in range(x.rank)])
