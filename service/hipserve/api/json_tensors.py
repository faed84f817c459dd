"""Inference JSON that holds tensors as numbers. Large texts take long, so these also run in a pool."""

import json
import math
from collections.abc import Callable, Sequence
from itertools import chain
from operator import length_hint
from typing import Any

import ml_dtypes
import msgspec
import numpy as np

from hipserve.api.reader import too_long
from hipserve.errors import InvalidRequest
from hipserve.graph import DataType
from hipserve.graph.spelling import quote
from hipserve.protocol import DATA_TYPES, InferRequest, InferTensor


def load_json(text: bytes, what: str, each_object: Callable[[dict[str, Any]], Any] | None = None) -> Any:
    """Takes NaN and Infinity, and a byte order mark."""
    try:
        return json.loads(text, object_hook=each_object)
    except RecursionError:
        raise InvalidRequest(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"{what} is not JSON: {error}") from None


def convert_json(content: Any, kind: Any, what: str) -> Any:
    try:
        return msgspec.convert(content, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidRequest(f"{what} is wrong: {str(error)[:300]}") from None


def decode_body(text: bytes, kind: Any) -> Any:
    return convert_json(load_json(text, "the body"), kind, "the body")


def decode_request(text: bytes, max_metadata_bytes: int) -> tuple[InferRequest, list[bytes]]:
    """Gives each `data` as bytes, and leaves it empty in the request."""
    what = "the request (or its first Inference-Header-Content-Length bytes)"
    content = load_json(text, what) if len(text) <= max_metadata_bytes else _load_long(text, what, max_metadata_bytes)
    request = convert_json(content, InferRequest, "the request")
    inline = [encode_data(tensor) for tensor in request.inputs if tensor.data is not None]
    inputs = tuple(
        tensor if tensor.data is None else msgspec.structs.replace(tensor, data=()) for tensor in request.inputs
    )
    return msgspec.structs.replace(request, inputs=inputs), inline


def _load_long(text: bytes, what: str, room: int) -> Any:
    """What is not data goes back to the event loop as objects, so it has a limit of its own."""
    too_much = too_long("the JSON apart from its data", room, "max_metadata_bytes")

    def count(fields: dict[str, Any]) -> dict[str, Any]:
        nonlocal room
        room -= 2 + sum(len(key) + length_hint(value) for key, value in fields.items() if key != "data")
        if room < 0:
            raise too_much
        return fields

    if b'"data"' not in text:
        raise too_much
    return load_json(text, what, count)


def encode_data(tensor: InferTensor) -> bytes:
    name, values = f"input {quote(tensor.name)}", list(tensor.data or ())
    if (data_type := DATA_TYPES.get(tensor.datatype)) is None:
        raise InvalidRequest(f"{name} has the datatype {quote(tensor.datatype)}; the types are {', '.join(DATA_TYPES)}")
    while (types := set(map(type, values))) == {list}:
        values = list(chain.from_iterable(values))
    # The plan checks the shape itself. One this long is wrong, and its product would take long.
    if len(tensor.shape) > 64 or len(values) != math.prod(tensor.shape):
        raise InvalidRequest(f"{name} has {len(values)} values, which is not its shape {[*tensor.shape[:64]]}")
    allowed = {bool} if data_type is DataType.BOOLEAN else {int, float} if data_type.is_float else {int}
    if types - allowed:
        wrong = next(value for value in values if type(value) not in allowed)
        raise InvalidRequest(f"{name} is {tensor.datatype}, so its data cannot hold {quote(wrong)}")
    if data_type.is_integer and values:
        limits = ml_dtypes.iinfo(data_type.numpy)
        if min(values) < limits.min or max(values) > limits.max:
            raise InvalidRequest(f"{name} is {tensor.datatype}, which holds {limits.min} to {limits.max} only")
    try:
        with np.errstate(all="ignore"):
            return np.array(values, float if data_type.is_float else data_type.numpy).astype(data_type.numpy).tobytes()
    except OverflowError:
        raise InvalidRequest(f"{name} holds an integer that is too large for a float") from None


def encode_reply(model_name: str, entries: Sequence[dict[str, Any]], data: dict[str, bytes]) -> bytes:
    """`data` holds the bytes of the outputs that go into the JSON, by name."""

    def filled(entry: dict[str, Any]) -> dict[str, Any]:
        if entry["name"] not in data:
            return entry
        data_type = DATA_TYPES[entry["datatype"]]
        values = np.frombuffer(data[entry["name"]], data_type.numpy)
        with np.errstate(invalid="ignore"):
            return entry | {"data": (values.astype(float) if data_type.is_float else values).tolist()}

    return json.dumps({"model_name": model_name, "outputs": [*map(filled, entries)]}, separators=(",", ":")).encode()
