"""Tensors and their layouts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from math import prod
from operator import index
from typing import Any

from hipserve.graph.data_type import DataType
from hipserve.graph.spelling import quote

Dims = tuple[int, ...]

UNKNOWN: Dims = (-1,)  # the dims of a tensor under construction that has none yet


def as_dims(values: Iterable[int]) -> Dims:
    return tuple(map(index, values))


def as_name(name: str) -> str:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name is a string, not {name!r:.40}; its shape goes in dim")
    return name


def packed(dims: Sequence[int], order: Sequence[int]) -> Dims:
    """The strides with no gaps whose axes run from outermost to innermost in `order`."""
    strides, step = [0] * len(dims), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= dims[axis]
    return tuple(strides)


def row_major(dims: Sequence[int]) -> Dims:
    return packed(dims, range(len(dims)))


@dataclass(eq=False, repr=False, kw_only=True)
class Tensor:
    """`dims` are in logical order; the layout lives in `strides`, which count elements."""

    uid: int = 0
    name: str = ""
    data_type: DataType = DataType.UNSET
    dims: Dims = ()
    strides: Dims = ()
    virtual: bool = False
    value: float | None = None
    is_runtime_pass_by_value: bool = False
    ragged_offset: Tensor | None = None
    ragged_offset_multiplier: int = 1
    alignment: int = 16
    # The fields that nobody has set. Validation works them out again, so a later setter reaches what depends on it.
    inferred: frozenset[str] = frozenset()
    on_change: Callable[[], None] | None = None

    @property
    def size(self) -> int:
        return prod(self.dims)

    @property
    def span(self) -> int:
        """The elements from the first to the last, gaps included."""
        return 1 + sum((extent - 1) * stride for extent, stride in zip(self.dims, self.strides, strict=True))

    @property
    def nbytes(self) -> int:
        return -(-self.span * self.data_type.bits // 8)

    @property
    def axis_order(self) -> Sequence[int]:
        """The axes from outermost to innermost. A broadcast tensor counts as row-major."""
        axes = range(len(self.dims))
        if len(self.strides) != len(self.dims) or 0 in self.strides:
            return axes
        return sorted(axes, key=lambda axis: (-self.strides[axis], self.dims[axis] == 1))

    def __repr__(self) -> str:
        return f"tensor {quote(self.name)} (uid {self.uid})" if self.name else f"tensor uid:{self.uid}"

    def set_uid(self, uid: int) -> Tensor:
        return self._set(uid=index(uid))

    def set_name(self, name: str) -> Tensor:
        return self._set(name=as_name(name))

    def set_data_type(self, data_type: Any) -> Tensor:
        return self._set(data_type=DataType.of(data_type))

    def set_dim(self, dim: Iterable[int]) -> Tensor:
        self._set(dims=as_dims(dim))
        if "strides" in self.inferred:
            self.strides = row_major(self.dims)
        return self

    def set_stride(self, stride: Iterable[int]) -> Tensor:
        return self._set(strides=as_dims(stride))

    def set_output(self, output: bool = True) -> Tensor:
        return self._set(virtual=not output)

    def set_is_virtual(self, virtual: bool) -> Tensor:
        return self._set(virtual=virtual)

    def set_value(self, value: float | None) -> Tensor:
        return self._set(value=value)

    def set_is_pass_by_value(self, runtime: bool) -> Tensor:
        return self._set(is_runtime_pass_by_value=runtime)

    def set_alignment(self, alignment: int) -> Tensor:
        return self._set(alignment=index(alignment))

    def set_ragged_offset(self, offset: Tensor | None, multiplier: int = 1) -> Tensor:
        return self._set(ragged_offset=offset, ragged_offset_multiplier=index(multiplier))

    def _set(self, **fields: Any) -> Tensor:
        vars(self).update(fields)
        self.inferred = self.inferred.difference(fields)
        if self.on_change:
            self.on_change()
        return self
