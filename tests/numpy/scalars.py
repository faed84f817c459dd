"""Conversion and Philox from their definitions, sharing no code with the kernels."""

import functools

import ml_dtypes
import numpy as np

from hipserve.graph import DataType


@functools.cache
@np.errstate(invalid="ignore")
def finite_values(data_type):
    """Every finite value of a narrow float type in order, and the code of each."""
    codes = np.arange(2**data_type.bits).astype(f"u{data_type.numpy.itemsize}")
    values = codes.view(data_type.numpy).astype(np.float64)
    finite = np.isfinite(values)
    values, first = np.unique(values[finite], return_index=True)
    return values, codes[finite][first]


@np.errstate(all="ignore")
def convert(array, data_type):
    """From float64, int64 or bool."""
    if data_type is DataType.BOOLEAN:
        return np.asarray(array != 0)
    if data_type.is_integral:
        info = ml_dtypes.iinfo(data_type.numpy)
        if array.dtype.kind == "f":
            whole = [0 if x != x else int(min(max(x, info.min), info.max)) for x in array.ravel().tolist()]
        else:
            whole = [(int(x) - info.min) % 2**data_type.bits + info.min for x in array.ravel().tolist()]
        return np.array(whole, data_type.numpy).reshape(array.shape)
    array = array.astype(np.float64)
    if data_type.bits > 8:
        return array.astype(data_type.numpy)
    values, codes = finite_values(data_type)
    above = np.searchsorted(values, array).clip(0, len(values) - 1)
    below = np.maximum(above - 1, 0)
    up, down = values[above] - array, array - values[below]
    takes_above = (data_type is DataType.FP8_E8M0) | (up < down) | ((up == down) & (codes[above] % 2 == 0))
    nearest = values[np.where(takes_above, above, below)]
    return np.where(np.isnan(array), np.nan if data_type.bits == 8 else 0, nearest).astype(data_type.numpy)


def philox(seed, *counter):
    """On Python integers, or on arrays of them."""
    keys, words = [seed % 2**32, seed % 2**64 // 2**32], list(counter)
    for _ in range(10):
        first, second = 0xD2511F53 * words[0], 0xCD9E8D57 * words[2]
        words = [
            second // 2**32 ^ words[1] ^ keys[0],
            second % 2**32,
            first // 2**32 ^ words[3] ^ keys[1],
            first % 2**32,
        ]
        keys = [(keys[0] + 0x9E3779B9) % 2**32, (keys[1] + 0xBB67AE85) % 2**32]
    return words
