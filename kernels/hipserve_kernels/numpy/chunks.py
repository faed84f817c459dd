"""Work on a tensor one cache-sized chunk at a time, so that temporaries stay small whatever its size."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from hipserve_kernels.numpy.convert import convert

Index = tuple[slice, ...]
CHUNK = 2**16  # elements


def chunks(dims: Sequence[int], limit: int = CHUNK, strides: Sequence[int] | None = None) -> Iterator[Index]:
    """Cover `dims` with boxes of at most `limit` elements, and at least one, long where `strides` are short."""
    cuts = {}
    for axis in sorted(range(len(dims)), key=lambda axis: (strides[axis] if strides else 0, -axis)):
        extent = dims[axis]
        pieces = -(-extent // max(limit, 1))
        step = -(-extent // pieces)
        cuts[axis] = [slice(start, min(start + step, extent)) for start in range(0, extent, step)]
        limit //= step
    return itertools.product(*(cuts[axis] for axis in range(len(dims))))


def extents(index: Index) -> tuple[int, ...]:
    return tuple(cut.stop - cut.start for cut in index)


def coordinates(index: Index) -> tuple[ndarray, ...]:
    """The positions along each axis of a chunk, shaped to broadcast against each other."""
    return np.ix_(*(np.arange(cut.start, cut.stop) for cut in index))


def part(array: ndarray, index: Index) -> ndarray:
    """The view that lines up with a chunk of a tensor that `array` broadcasts to."""
    cuts = zip(index[len(index) - array.ndim :], array.shape, strict=True)
    own = tuple(cut if extent > 1 else slice(None) for cut, extent in cuts)
    return array[own] if own else array


def store(out: ndarray, values: Any) -> None:
    """Convert `values`, which broadcast to `out`, into it."""
    values = np.asarray(values)
    if values.dtype == out.dtype or out.size <= CHUNK:
        out[...] = convert(values, out.dtype)
        return
    for index in chunks(out.shape, strides=out.strides):
        out[index] = convert(part(values, index), out.dtype)


def apply(function: Callable[..., Any], out: ndarray, *arrays: ndarray, dtype: np.dtype) -> None:
    """`out = function(*arrays)`, element by element. `out` may be one of the arrays."""
    for index in chunks(out.shape, strides=out.strides):
        store(part(out, index), function(*(convert(part(array, index), dtype) for array in arrays)))


def fold(ufunc: np.ufunc, values: ndarray, into: ndarray) -> None:
    """Combine `values` with `into`, reducing the axes that `into` broadcasts along."""
    shape = (1,) * (values.ndim - into.ndim) + into.shape
    axes = tuple(axis for axis, extent in enumerate(shape) if extent == 1)
    ufunc(into, ufunc.reduce(values, axes, into.dtype, keepdims=True).reshape(into.shape), out=into)


def total(function: Callable[..., Any], dims: Sequence[int], *arrays: ndarray, dtype: np.dtype) -> ndarray:
    """The sum of `function(*arrays)` down to `dims`. It is kept in float64, since NumPy adds across rows naively."""
    sums = np.zeros(dims)
    for index in chunks(arrays[0].shape, strides=arrays[0].strides):
        fold(np.add, function(*(convert(part(array, index), dtype) for array in arrays)), part(sums, index))
    return sums


def scalar(array: ndarray | None, default: float = 1.0) -> float:
    return default if array is None else array.astype(np.float64).item()
