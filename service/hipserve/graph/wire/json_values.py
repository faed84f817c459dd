"""Untrusted JSON: parsed within limits, and each value checked against a kind of the schema."""

import json
from typing import Any

import numpy as np

from hipserve.errors import InvalidGraph, TooLarge
from hipserve.graph.data_type import DataType
from hipserve.graph.limits import GraphLimits
from hipserve.graph.spelling import member, quote
from hipserve.graph.wire.kinds import ENUMS

MAX_NESTING = 32

_INTEGERS = {"q": range(-(2**63), 2**63), "i": range(-(2**31), 2**31), "I": range(2**32), "B": range(256)}
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_DEPTH_STEPS = bytes(1 if byte in b"[{" else 255 if byte in b"]}" else 0 for byte in range(256))
_CONTAINER_BYTES, _VALUE_BYTES = 32, 8
_CHUNK = 2**16
_LONG_BYTES = 2**23  # under this, the parser is quick to say where the mistake is


def parse(data: bytes, limits: GraphLimits) -> Any:
    try:
        if (encoding := json.detect_encoding(data)) != "utf-8":
            data = data.decode(encoding).encode()
        if len(data) > MAX_NESTING:
            _measure(data, limits)
        return json.loads(data.decode())
    except UnicodeError as error:
        raise InvalidGraph(f"the JSON is not valid Unicode ({error}); save it as UTF-8") from None
    except ValueError as error:
        raise InvalidGraph(f"the JSON is malformed or cut short: {error}") from None


def _measure(text: bytes, limits: GraphLimits) -> None:
    """Refuse what would take too much stack or memory to parse, from the brackets and commas outside strings."""
    unescaped = text.replace(b"\\\\", b"").replace(b'\\"', b"") if b"\\" in text else text
    depth, size, in_string = 0, 0, False
    for start in range(0, len(unescaped), _CHUNK):
        if not (chunk := unescaped[start : start + _CHUNK].translate(None, _NOT_STRUCTURE)):
            continue
        symbols = np.frombuffer(chunk, np.uint8)
        quoted = np.logical_xor.accumulate(symbols == ord('"')) ^ in_string
        steps = np.frombuffer(chunk.translate(_DEPTH_STEPS), np.int8) * ~quoted
        depths = steps.cumsum() + depth
        if depths.max() > MAX_NESTING:
            raise TooLarge(f"the JSON nests deeper than the limit of {MAX_NESTING} levels; a graph needs 5")
        containers, values = np.count_nonzero(steps > 0), np.count_nonzero((symbols == ord(",")) & ~quoted)
        size += int(containers * _CONTAINER_BYTES + values * _VALUE_BYTES)
        limits.enforce("max_graph_bytes", size, "the graph decodes to at least {} bytes")
        depth, in_string = int(depths[-1]), bool(quoted[-1])
    if depth > 0 and len(text) > _LONG_BYTES:
        raise InvalidGraph(f"the JSON is malformed or cut short: {depth} of its brackets are never closed")


def typed(name: str, kind: str, value: Any) -> Any:
    """`value` as a FlatBuffer would give it back from a field of this kind."""
    if kind in _INTEGERS:
        number = int(value) if type(value) is float and value.is_integer() else value
        if type(number) is int and number in _INTEGERS[kind]:
            return number
        wanted = f"an integer from {_INTEGERS[kind][0]} to {_INTEGERS[kind][-1]}"
    elif kind[0] == "[":
        if type(value) is list:
            entries = tuple(typed(name, kind[1:-1], entry) for entry in value)
            return bytes(entries) if kind == "[B]" else entries
        wanted = "an array"
    elif kind in ENUMS:
        try:
            return member(ENUMS[kind], value)
        except InvalidGraph as error:
            raise InvalidGraph(f"{name}: {error}") from None
    elif kind == "string":
        # An escape can spell half a surrogate pair, which no encoding can hold.
        if type(value) is str and value.encode(errors="ignore").decode() == value:
            return value
        wanted = "a string of valid Unicode"
    elif kind == "?":
        if value in (True, False):
            return bool(value)
        wanted = "true or false"
    else:
        if type(value) is float or (type(value) is int and value.bit_length() < 1000):
            return DataType.FLOAT.convert(value) if kind == "f" else float(value)
        wanted = "a number"
    raise InvalidGraph(f"{name} has {quote(value)}; it needs {wanted}")


def as_object(name: str, value: Any) -> dict[str, Any]:
    if type(value) is not dict:
        raise InvalidGraph(f"{name} is {quote(value)}; it needs to be an object")
    return value
