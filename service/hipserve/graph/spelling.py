"""Enum members by the names that people write, and users' text inside messages."""

import json
from enum import IntEnum
from functools import cache

from hipserve.errors import InvalidGraph

# The spellings of NumPy, PyTorch, the inference protocol and hipDNN's reference data.
_ALIASES = {
    "FLOAT": ("float32", "fp32"),
    "HALF": ("float16", "fp16"),
    "BFLOAT16": ("bf16", "bfp16"),
    "DOUBLE": ("float64", "fp64"),
    "BOOLEAN": ("bool",),
    "FP8_E4M3": ("float8_e4m3fn",),
    "FP8_E5M2": ("float8_e5m2",),
    "FP8_E8M0": ("float8_e8m0fnu",),
    "FP4_E2M1": ("float4_e2m1fn",),
    "FP6_E2M3": ("float6_e2m3fn",),
    "FP6_E3M2": ("float6_e3m2fn",),
    "FP8_E4M3_FNUZ": ("float8_e4m3fnuz",),
    "FP8_E5M2_FNUZ": ("float8_e5m2fnuz",),
    "MIN_OP": ("min",),
    "MAX_OP": ("max",),
}


@cache
def _members(enum: type[IntEnum]) -> dict[object, IntEnum]:
    return {key: item for item in enum for key in (item.value, item.name.lower(), *_ALIASES.get(item.name, ()))}


def member[E: IntEnum](enum: type[E], spelling: object) -> E:
    """Look a member up by its number or by its name in any letter case."""
    if isinstance(spelling, enum):
        return spelling
    key = spelling.lower() if isinstance(spelling, str) else spelling
    if type(key) in (str, int) and (found := _members(enum).get(key)) is not None:
        return found  # type: ignore[return-value]
    raise InvalidGraph(f"{quote(spelling)} is not a {enum.__name__}; use one of {choices(enum)}")


def choices(enum: type[IntEnum]) -> str:
    return ", ".join(item.name.lower() for item in enum if not item.name.endswith("SET"))


def quote(value: object) -> str:
    """A value for a message: on one line, and short."""
    if isinstance(value, list | dict):
        return "an array" if isinstance(value, list) else "an object"
    if isinstance(value, str):
        value = value[:100].encode(errors="replace").decode()
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 100 else text[:100] + "..."
