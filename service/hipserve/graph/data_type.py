"""Element types."""

from __future__ import annotations

from enum import IntEnum
from functools import cached_property
from math import isnan, nan
from typing import Any

import ml_dtypes
import numpy as np

from hipserve.errors import InvalidGraph
from hipserve.graph.spelling import member


class DataType(IntEnum):
    """The numbers are those of the wire. The last three are ours, for MIOpen's pooling indices."""

    UNSET = 0
    FLOAT = 1
    HALF = 2
    BFLOAT16 = 3
    DOUBLE = 4
    UINT8 = 5
    INT32 = 6
    INT8 = 7
    FP8_E4M3 = 8
    FP8_E5M2 = 9
    FP8_E8M0 = 10
    FP4_E2M1 = 11
    FP6_E2M3 = 12
    FP6_E3M2 = 13
    INT4 = 14
    INT64 = 15
    BOOLEAN = 16
    FP8_E4M3_FNUZ = 17
    FP8_E5M2_FNUZ = 18
    UINT16 = 125
    UINT32 = 126
    UINT64 = 127

    @classmethod
    def of(cls, spelling: Any) -> DataType:
        """From a member, a name ("half", "float16", "FP16"), or a NumPy or PyTorch dtype."""
        if not isinstance(spelling, str | int):
            spelling = np.dtype(spelling).name if isinstance(spelling, type) else str(spelling).removeprefix("torch.")
        return member(cls, spelling)

    @cached_property
    def bits(self) -> int:
        return _FACTS[self][0]

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        return np.dtype(_FACTS[self][1])

    @cached_property
    def protocol(self) -> str:
        """The name in the Open Inference Protocol, or hipDNN's where that has none."""
        names = {"FLOAT": "FP32", "HALF": "FP16", "BFLOAT16": "BF16", "DOUBLE": "FP64", "BOOLEAN": "BOOL"}
        return names.get(self.name, self.name)

    @cached_property
    def is_integral(self) -> bool:
        return "INT" in self.name

    @cached_property
    def is_float(self) -> bool:
        return not self.is_integral and self not in (DataType.UNSET, DataType.BOOLEAN)

    def convert(self, value: float) -> float:
        """The number that `value` becomes in this type. Floats round; an integer must fit."""
        if self is DataType.BOOLEAN:
            return bool(value)
        if self.is_float:
            with np.errstate(all="ignore"):
                rounded = float(np.float64(value).astype(self.numpy))
            return nan if isnan(rounded) else rounded  # JSON keeps neither the sign nor the payload of a NaN
        limits = ml_dtypes.iinfo(self.numpy)
        if not limits.min <= value <= limits.max or value != int(value):
            raise InvalidGraph(f"{self.name} cannot hold {value}; it holds the integers {limits.min} to {limits.max}")
        return int(value)


_FACTS: dict[DataType, tuple[int, Any]] = {
    DataType.FLOAT: (32, np.float32),
    DataType.HALF: (16, np.float16),
    DataType.BFLOAT16: (16, ml_dtypes.bfloat16),
    DataType.DOUBLE: (64, np.float64),
    DataType.UINT8: (8, np.uint8),
    DataType.INT32: (32, np.int32),
    DataType.INT8: (8, np.int8),
    DataType.FP8_E4M3: (8, ml_dtypes.float8_e4m3fn),
    DataType.FP8_E5M2: (8, ml_dtypes.float8_e5m2),
    DataType.FP8_E8M0: (8, ml_dtypes.float8_e8m0fnu),
    DataType.FP4_E2M1: (4, ml_dtypes.float4_e2m1fn),
    DataType.FP6_E2M3: (6, ml_dtypes.float6_e2m3fn),
    DataType.FP6_E3M2: (6, ml_dtypes.float6_e3m2fn),
    DataType.INT4: (4, ml_dtypes.int4),
    DataType.INT64: (64, np.int64),
    DataType.BOOLEAN: (8, np.bool_),
    DataType.FP8_E4M3_FNUZ: (8, ml_dtypes.float8_e4m3fnuz),
    DataType.FP8_E5M2_FNUZ: (8, ml_dtypes.float8_e5m2fnuz),
    DataType.UINT16: (16, np.uint16),
    DataType.UINT32: (32, np.uint32),
    DataType.UINT64: (64, np.uint64),
}
