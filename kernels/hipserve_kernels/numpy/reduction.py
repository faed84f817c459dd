"""The reduction modes."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy import ndarray

from hipserve_kernels.numpy.chunks import chunks, fold, part, store
from hipserve_kernels.numpy.convert import convert, limits
from hipserve_kernels.numpy.pointwise import divide

# What each mode makes of an element, and how it combines them.
MODES: dict[str, tuple[Callable[..., Any], np.ufunc]] = {
    "ADD": (np.asarray, np.add),
    "AMAX": (np.abs, np.maximum),
    "AVG": (np.asarray, np.add),
    "MAX_OP": (np.asarray, np.maximum),
    "MIN_OP": (np.asarray, np.minimum),
    "MUL": (np.asarray, np.multiply),
    "MUL_NO_ZEROS": (lambda x: np.where(x == 0, 1, x), np.multiply),
    "NORM1": (np.abs, np.add),
    "NORM2": (np.square, np.add),
}


def reduction(mode: str, x: ndarray, y: ndarray, dtype: np.dtype, **_: Any) -> None:
    term, combine = MODES[mode]
    if dtype.kind == "f" and combine.identity is not None:
        dtype = np.dtype(np.float64)  # NumPy adds across rows naively, which float32 would not bear
    low, high = (-np.inf, np.inf) if dtype.kind == "f" else limits(dtype)
    start = {"maximum": low, "minimum": high}.get(combine.__name__, combine.identity)
    for kept in chunks(y.shape, strides=y.strides):
        source = x[tuple(cut if extent > 1 else slice(None) for cut, extent in zip(kept, y.shape, strict=True))]
        result = np.full(y[kept].shape, start, dtype)
        for index in chunks(source.shape, strides=source.strides):
            fold(combine, term(convert(source[index], dtype)), part(result, index))
        if mode == "AVG":
            result = divide(result, np.array(x.size // y.size, dtype))
        store(y[kept], np.sqrt(result) if mode == "NORM2" else result)
