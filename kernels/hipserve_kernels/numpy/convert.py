"""Conversion between data types, as every engine does it."""

from functools import cache

import ml_dtypes
import numpy as np
from numpy import ndarray

E8M0 = np.dtype(ml_dtypes.float8_e8m0fnu)
WITHOUT_NAN = {np.dtype(t) for t in (ml_dtypes.float4_e2m1fn, ml_dtypes.float6_e2m3fn, ml_dtypes.float6_e3m2fn)}


@cache
def is_float(dtype: np.dtype) -> bool:
    return "float" in dtype.name


def limits(dtype: np.dtype) -> tuple[float, float]:
    """The lowest and the largest finite value."""
    if is_float(dtype):
        return float(ml_dtypes.finfo(dtype).min), float(ml_dtypes.finfo(dtype).max)
    return ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max


def convert(values: ndarray, dtype: np.dtype) -> ndarray:
    """Floats saturate into integers and into floats of 8 bits or fewer. Integers wrap into integers."""
    if values.dtype == dtype:
        return values
    if values.dtype.itemsize <= 2 and values.dtype.kind not in "biu":
        values = values.astype(np.float32 if is_float(values.dtype) else np.int8)
    if dtype.kind == "b":
        return np.asarray(values != 0)
    if not is_float(dtype):
        return _truncate(values, dtype) if is_float(values.dtype) else values.astype(dtype)
    if dtype.itemsize > 1:
        return values.astype(dtype, copy=False)
    values = np.clip(values if is_float(values.dtype) else values.astype(np.float64), *limits(dtype))
    if dtype == E8M0:
        fraction, exponent = np.frexp(values)
        return np.where(np.isnan(values), 255, exponent + 127 - (fraction == 0.5)).astype(np.uint8).view(dtype)
    return np.asarray(np.nan_to_num(values) if dtype in WITHOUT_NAN else values).astype(dtype)


def _truncate(values: ndarray, dtype: np.dtype) -> ndarray:
    low, high = limits(dtype)
    above = values >= float(high + 1)  # a power of two, which a float holds exactly where `high` may round
    inside = np.where(above | np.isnan(values), 0, np.maximum(values, low))
    whole = np.dtype(np.uint64 if dtype == np.uint64 else np.int64)
    return np.where(above, whole.type(high), inside.astype(whole)).astype(dtype)


def convert_toward(values: ndarray, dtype: np.dtype, up: bool) -> ndarray:
    """Round values that are not negative up or down, where `convert` rounds to the nearest."""
    if not is_float(dtype):
        return convert(np.ceil(values) if up else values, dtype)
    values = np.minimum(values, limits(dtype)[1])
    nearest = convert(np.asarray(values), dtype)
    codes, exact = nearest.view(f"u{dtype.itemsize}"), nearest.astype(np.float64)
    return np.asarray(codes + (exact < values) if up else codes - (exact > values)).view(dtype)
