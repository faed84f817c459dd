"""The hipserve.* ops."""

import math
from collections.abc import Sequence

import numpy as np
from numpy import ndarray

from hipserve_kernels.numpy.chunks import chunks, coordinates, store
from hipserve_kernels.numpy.convert import convert, convert_toward
from hipserve_kernels.numpy.memory import check_range, strided
from hipserve_kernels.numpy.philox import philox, uniform


def copy(x: ndarray, y: ndarray, **_: object) -> None:
    y[...] = x


def view(x: ndarray, y: ndarray, offset: int, strides: Sequence[int], **_: object) -> None:
    y[...] = strided(np.ravel(x)[offset:], y.shape, strides)


def concat(xs: Sequence[ndarray], y: ndarray, axis: int, **_: object) -> None:
    ends = np.cumsum([x.shape[axis] for x in xs])
    for x, out in zip(xs, np.split(y, ends[:-1], axis), strict=True):
        store(out, x)


def positions(index: ndarray, extent: int) -> ndarray:
    """Checked indices, where a negative one counts from the end."""
    check_range("the index", index, -extent, extent - 1)
    return index.astype(np.int64) % extent


def gather(x: ndarray, index: ndarray, y: ndarray, axis: int, **_: object) -> None:
    taken = x.swapaxes(0, axis)[positions(index.ravel(), x.shape[axis])]  # `np.take` would copy a strided x first
    store(y, taken.swapaxes(0, axis).reshape(y.shape))


def scatter_add(updates: ndarray, index: ndarray, y: ndarray, axis: int, dtype: np.dtype, **_: object) -> None:
    extent, width = y.shape[axis], math.prod(y.shape[axis + 1 :])
    rows = positions(index.ravel(), extent)
    updates = updates.reshape(-1, rows.size, width)
    sums = np.zeros(y.size, dtype)
    for chunk in chunks(updates.shape):
        outer, row, inner = coordinates(chunk)
        np.add.at(sums, ((outer * extent + rows[row]) * width + inner).ravel(), convert(updates[chunk], dtype).ravel())
    store(y, sums.reshape(y.shape))


def random(seed: ndarray, y: ndarray, stream: int, **_: object) -> None:
    y = np.atleast_1d(y)
    for chunk in chunks(y.shape, 2**13):
        position = np.ravel_multi_index(coordinates(chunk), y.shape)
        values = uniform(philox(int(seed.item()), position, position >> 32, stream, 0)[0])
        y[chunk] = convert_toward(values.astype(np.float64), y.dtype, up=False)
