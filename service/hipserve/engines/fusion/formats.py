"""How each data type lies in memory, and the arithmetic that turns it into a number and back."""

import math

import ml_dtypes
import numpy as np

from hipserve.engines.fusion.expr import (
    BOOL,
    FLOAT32,
    FLOAT64,
    HALVES,
    INT32,
    INT64,
    Expr,
    const,
    make,
    maximum,
    minimum,
    where,
)
from hipserve.graph import DataType
from hipserve.target import Target

BYTE = "uint8"
_FNUZ = (DataType.FP8_E4M3_FNUZ, DataType.FP8_E5M2_FNUZ)
# Every other small float is converted with integer arithmetic, which gives the same bits on every target.
_IN_HARDWARE = {("sm_90", DataType.FP8_E4M3): "float8e4nv", ("sm_90", DataType.FP8_E5M2): "float8e5"}


def is_small_float(data_type: DataType) -> bool:
    return data_type.is_float and data_type.bits <= 8


def stored_kind(data_type: DataType) -> str:
    as_byte = is_small_float(data_type) or data_type in (DataType.BOOLEAN, DataType.INT4)
    return BYTE if as_byte else np.dtype(data_type.numpy).name


def largest(data_type: DataType) -> float:
    return float(ml_dtypes.finfo(data_type.numpy).max if data_type.is_float else ml_dtypes.iinfo(data_type.numpy).max)


def decode(code: Expr, data_type: DataType, target: Target) -> Expr:
    if data_type == DataType.BOOLEAN:
        return code.ne(0)
    if data_type == DataType.INT4:
        return code.to(INT32) << 28 >> 28
    if data_type == DataType.FP8_E8M0:
        code = code.to(INT32)
        return where(code.eq(255), math.nan, maximum(code << 23, 1 << 22).bits_as(FLOAT32))
    if kind := _IN_HARDWARE.get((target.name, data_type)):
        return code.bits_as(kind).to("float16")
    return _decode_small(code.to(INT32), data_type) if is_small_float(data_type) else code


def encode(value: Expr, data_type: DataType, target: Target, may_stay_wide: bool = False) -> Expr:
    kind = stored_kind(data_type)
    if data_type == DataType.BOOLEAN:
        return truth(value).to(BYTE)
    if not data_type.is_float:
        whole = _saturate(value, data_type) if value.is_float else value
        return whole.to(INT64).to(kind) & 15 if data_type == DataType.INT4 else whole.to(INT64).to(kind)
    if kind == FLOAT64 or (value.kind == kind and value.is_float):
        return value.to(kind)
    value = value.to(FLOAT32)
    if data_type == DataType.FP8_E8M0:
        return _round_up_to_power(value).to(BYTE)
    if native := _IN_HARDWARE.get((target.name, data_type)):
        return value.to(native).bits_as(BYTE)
    if is_small_float(data_type):
        return _encode_small(value, data_type).to(BYTE)
    return make("soften", kind, value) if may_stay_wide and kind in HALVES else value.to(kind)


def truth(value: Expr) -> Expr:
    return value if value.kind == BOOL else (value.to(FLOAT32) if value.kind in HALVES else value).ne(0)


def _saturate(value: Expr, data_type: DataType) -> Expr:
    """Toward zero, with NaN as zero."""
    limits = ml_dtypes.iinfo(data_type.numpy)
    value, kind = value.to(FLOAT64 if value.kind == FLOAT64 else FLOAT32), "uint64" if limits.max >= 2**63 else INT64
    high, low = value >= float(limits.max), value <= float(limits.min)
    whole = where(high | low | value.ne(value), 0, value).to(kind)
    return where(high, int(limits.max), where(low, int(limits.min), whole))


def _round_up_to_power(value: Expr) -> Expr:
    bits = value.bits_as(INT32)
    code = where(value <= 2.0**-127, 0, minimum((minimum(bits, 255 << 23) + (2**23 - 1)) >> 23, 254))
    return where(value.ne(value), 255, code)


def _decode_small(code: Expr, data_type: DataType) -> Expr:
    info, sign = ml_dtypes.finfo(data_type.numpy), 1 << (data_type.bits - 1)
    magnitude = code & (sign - 1)
    normal = ((magnitude << (23 - info.nmant)) + ((126 + info.minexp) << 23)).bits_as(FLOAT32)
    value = where(magnitude < (1 << info.nmant), magnitude.to(FLOAT32) * float(info.smallest_subnormal), normal)
    if data_type == DataType.FP8_E5M2:
        value = where(magnitude < 0x7C, value, where(magnitude.eq(0x7C), const(math.inf, FLOAT32), math.nan))
    elif data_type.bits == 8:
        value = where(code.eq(0x80) if data_type in _FNUZ else magnitude.eq(0x7F), math.nan, value)
    return where(code >= sign, -value, value)


def _encode_small(value: Expr, data_type: DataType) -> Expr:
    """To nearest even, and never past the largest finite value."""
    info, is_nan = ml_dtypes.finfo(data_type.numpy), value.ne(value)
    magnitude = minimum(where(is_nan, 0, abs(value)), float(info.max))
    exponent = maximum((magnitude.bits_as(INT32) >> 23) - 127, info.minexp)
    scaled = magnitude * ((127 + info.nmant - exponent) << 23).bits_as(FLOAT32)
    # Adding 2**23 rounds to an integer and leaves it in the low bits.
    code = ((exponent - info.minexp) << info.nmant) + ((scaled + 2.0**23).bits_as(INT32) & 0xFF)
    negative = value.bits_as(INT32) < 0
    if data_type in _FNUZ:
        return where(is_nan, 0x80, where(negative & code.ne(0), code | 0x80, code))
    code = where(negative, code | (1 << (data_type.bits - 1)), code)
    return where(is_nan, 0x7F if data_type.bits == 8 else 0, code)
