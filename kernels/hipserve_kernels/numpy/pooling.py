"""Max and average pooling, both ways."""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from typing import Any

import numpy as np
from numpy import ndarray

from hipserve_kernels.numpy.chunks import Index, chunks, store
from hipserve_kernels.numpy.convert import convert, is_float, limits
from hipserve_kernels.numpy.memory import check_range

GATHERED = 2**19  # window elements at a time


class Windows:
    """The windows of a chunk of outputs, cut down to the input and `margin` elements of padding around it.

    `positions` is [outputs, taps]: row-major places in one channel of the input, or -1. A window that is cut
    shorter than the others repeats its last element, which no maximum minds; `inside` counts each one once.
    """

    def __init__(
        self,
        outputs: Index,
        image: Sequence[int],
        margin: int,
        window: Sequence[int],
        stride: Sequence[int],
        pre_padding: Sequence[int],
        **_: Any,
    ) -> None:
        places, valid, fresh = [], [], []
        for axis, (cut, extent) in enumerate(zip(outputs, image, strict=True)):
            start = np.arange(cut.start, cut.stop)[:, None] * stride[axis] - pre_padding[axis]
            first = np.clip(start, -margin, extent)
            last = np.clip(start + window[axis] - 1, -1, extent - 1 + margin)
            taps = first + np.arange(min(window[axis], extent + 2 * margin))
            place = np.minimum(taps, last)
            shape = [1] * 2 * len(image)
            shape[axis], shape[len(image) + axis] = place.shape
            places.append(place.reshape(shape) * math.prod(image[axis + 1 :]))
            valid.append(((place >= 0) & (place < extent) & (first <= last)).reshape(shape))
            fresh.append((taps <= last).reshape(shape))
        real = reduce(np.logical_and, valid)
        count = math.prod(real.shape[: len(image)])
        self.positions = np.where(real, sum(places), -1).reshape(count, -1)
        self.inside = reduce(np.logical_and, fresh, real).reshape(count, -1)
        self.volume = math.prod(window)

    def divisor(self, resample_mode: str) -> ndarray:
        if resample_mode == "AVGPOOL_INCLUDE_PADDING":
            return np.array(float(self.volume))
        return np.maximum(self.inside.sum(-1), 1)


def split(
    image: ndarray, pooled: ndarray, margin: int, geometry: dict[str, Any]
) -> Iterator[tuple[Index, Iterable[tuple[Index, Windows]]]]:
    """Chunks of whole channels, each with its windows in chunks of outputs."""
    taps = math.prod(min(w, extent + 2) for w, extent in zip(geometry["window"], image.shape[2:], strict=True))
    work = taps * math.prod(pooled.shape[2:])

    def windows() -> Iterator[tuple[Index, Windows]]:
        for outputs in chunks(pooled.shape[2:], GATHERED // taps):
            yield outputs, Windows(outputs, image.shape[2:], margin, **geometry)

    shared = list(windows()) if work <= 4 * GATHERED else None
    for channels in chunks(image.shape[:2], GATHERED // max(work, math.prod(image.shape[2:]))):
        yield channels, shared or windows()


def forward(
    x: ndarray,
    y: ndarray,
    resample_mode: str,
    padding_mode: str,
    dtype: np.dtype,
    index: ndarray | None = None,
    **geometry: Any,
) -> None:
    maximum = resample_mode == "MAXPOOL"
    ignores_padding = maximum and padding_mode == "NEG_INF_PAD"
    if maximum and not is_float(x.dtype):
        dtype = np.dtype(np.int64)
    for channels, pieces in split(x, y, int(maximum and not ignores_padding), geometry):
        source = x[channels]
        # A row for each place in the image, and a last one for position -1.
        rows = np.zeros((math.prod(x.shape[2:]) + 1, math.prod(source.shape[:2])), dtype)
        store(np.moveaxis(rows[:-1].reshape(*x.shape[2:], *source.shape[:2]), (-2, -1), (0, 1)), source)
        if ignores_padding:
            rows[-1] = limits(np.dtype(np.float32) if dtype.kind == "f" and y.dtype != np.float64 else dtype)[0]
        for outputs, windows in pieces:
            out = y[channels + outputs]
            if maximum:
                values = rows[windows.positions]
                result = values.max(1)
                if index is not None:
                    won = np.take_along_axis(windows.positions, values.argmax(1), 1)
                    store(index[channels + outputs], won.T.reshape(out.shape))  # -1 wraps to an unsigned maximum
            else:
                sums = rows[np.where(windows.inside, windows.positions, -1)].sum(1, dtype=np.float64)
                result = sums / windows.divisor(resample_mode).reshape(-1, 1)
            store(out, result.T.reshape(out.shape))


def backward(
    dy: ndarray, dx: ndarray, resample_mode: str, dtype: np.dtype, index: ndarray | None = None, **geometry: Any
) -> None:
    volume = math.prod(dx.shape[2:])
    for channels, pieces in split(dx, dy, 0, geometry):
        out = dx[channels]
        count = math.prod(out.shape[:2])
        sums = np.zeros((count, 1 + volume), dtype)  # the first column takes what goes to position -1
        origins = (np.arange(count) * (1 + volume) + 1).reshape(-1, 1, 1)
        for outputs, windows in pieces:
            values = convert(dy[channels + outputs], dtype).reshape(count, -1, 1)
            if resample_mode == "MAXPOOL":
                assert index is not None
                positions = winners(index[channels + outputs], volume).reshape(count, -1, 1)
            else:
                positions = np.where(windows.inside, windows.positions, -1)
                values = values / windows.divisor(resample_mode).astype(dtype).reshape(-1, 1)
            targets = origins + positions
            np.add.at(sums.reshape(-1), targets.ravel(), np.broadcast_to(values, targets.shape).ravel())
        store(out, sums[:, 1:].reshape(out.shape))


def winners(index: ndarray, volume: int) -> ndarray:
    """Checked positions, with -1 for no element, which an unsigned type spells as its maximum."""
    none = limits(index.dtype)[1] if index.dtype.kind == "u" else -1
    named = index != none
    check_range("the pooling index", index[named], 0, volume - 1)
    return np.where(named, index.astype(np.int64), -1)
