"""Depthwise convolution with channels last. BLAS has nothing to gain here, so `einsum` reads the windows in place."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.stride_tricks import sliding_window_view

from hipserve_kernels.numpy.chunks import chunks, store

CACHED = 2**19  # elements of images at a time


def suits(x: ndarray, w: ndarray, y: ndarray, fields: dict[str, Any]) -> bool:
    is_depthwise = 1 < fields["groups"] == x.shape[1] == y.shape[1] and x.strides[1] == x.itemsize
    padded = _padded(w, y, fields["stride"], fields["dilation"])
    # Tiled weights and the padded image must not outgrow the tensors.
    is_small = w.size * y.shape[-1] <= max(y.size, CACHED) and math.prod(padded) <= 2 * x[0, 0].size
    return is_depthwise and is_small and min(fields["pre_padding"]) >= 0 and y.shape[1] * y.shape[-1] >= 64


def forward(x: ndarray, w: ndarray, y: ndarray, **fields: Any) -> None:
    weights = np.tile(_taps(w, fields).astype(fields["dtype"]), y.shape[-1])
    rows, taps = _labels(x)
    for batch, windows in _windows(x, w, y, **fields):
        own = np.moveaxis(y[batch], 1, -1)
        store(own, np.einsum(windows, [*rows, *taps, 0], weights, [*taps, 0], [*rows, 0]).reshape(own.shape))


def weight_gradient(x: ndarray, dy: ndarray, dw: ndarray, **fields: Any) -> None:
    (rows, taps), sums = _labels(x), np.zeros((*dw.shape[2:], dy.shape[-1] * len(dw)), fields["dtype"])
    for batch, windows in _windows(x, dw, dy, **fields):
        gradient = np.ascontiguousarray(np.moveaxis(dy[batch], 1, -1), fields["dtype"])
        gradient = gradient.reshape(*gradient.shape[:-2], -1)
        sums += np.einsum(windows, [*rows, *taps, 0], gradient, [*rows, 0], [*taps, 0])
    store(_taps(dw, fields), sums.reshape(*dw.shape[2:], -1, len(dw)).sum(-2))


def _labels(x: ndarray) -> tuple[range, range]:
    """For `einsum`. Label 0 runs along a row, over its pixels and their channels, and makes the one inner loop."""
    return range(1, x.ndim - 1), range(x.ndim, 2 * x.ndim - 2)


def _taps(w: ndarray, fields: dict[str, Any]) -> ndarray:
    """A view as [*taps, channels]."""
    taps = np.moveaxis(w[:, 0], 0, -1)
    return np.flip(taps, tuple(range(taps.ndim - 1))) if fields["conv_mode"] == "CONVOLUTION" else taps


def _padded(w: ndarray, y: ndarray, stride: Sequence[int], dilation: Sequence[int]) -> list[int]:
    along = zip(y.shape[2:], w.shape[2:], stride, dilation, strict=True)
    return [(count - 1) * step + (taps - 1) * gap + 1 for count, taps, step, gap in along]


def _windows(
    x: ndarray, w: ndarray, y: ndarray, stride: Sequence[int], dilation: Sequence[int], **fields: Any
) -> Iterator[tuple[slice, ndarray]]:
    """A few images at a time, as [images, *rows, *taps, a row's pixels and channels]."""
    extents, spatial = _padded(w, y, stride, dilation), tuple(range(1, x.ndim - 1))
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(w.shape[2:], dilation, strict=True)]
    inside = [slice(pre, pre + extent) for pre, extent in zip(fields["pre_padding"], x.shape[2:], strict=True)]
    every = [slice(None, None, step) for step in (1, *stride, 1, *dilation)]
    for (batch,) in chunks(x.shape[:1], CACHED // x[0].size):
        padded = np.zeros((len(x[batch]), *extents, x.shape[1]), fields["dtype"])
        image = padded[:, *inside]
        store(image, np.moveaxis(x[batch], 1, -1)[tuple(map(slice, image.shape))])
        windows = sliding_window_view(padded, reach, spatial)[*every]  # type: ignore[call-overload]
        windows = np.moveaxis(windows, (x.ndim - 2, x.ndim - 1), (-2, -1))
        yield batch, windows.reshape(*windows.shape[:-2], -1)  # a copy only if the last stride is not 1
