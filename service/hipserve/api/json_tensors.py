"""Inference JSON that holds tensors as numbers. Large texts take long, so these also run in a pool."""

import json
import math
from collections.abc import Sequence
from itertools import chain
from typing import Any

import ml_dtypes
import msgspec
import numpy as np

from hipserve.errors import InvalidRequest
from hipserve.graph import DataType
from hipserve.graph.spelling import quote
from hipserve.protocol import DATA_TYPES, InferRequest, InferTensor


def load_json(text: bytes, what: str) -> Any:
    """Takes NaN and Infinity, and a byte order mark."""
    try:
        return json.loads(text)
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


def decode_request(text: bytes) -> tuple[InferRequest, list[bytes]]:
    """Gives each `data` as bytes, and leaves it empty in the request."""
    what = "the request (or its first Inference-Header-Content-Length bytes)"
    request = convert_json(load_json(text, what), InferRequest, "the request")
    inline = [encode_data(tensor) for tensor in request.inputs if tensor.data is not None]
    inputs = tuple(
        tensor if tensor.data is None else msgspec.structs.replace(tensor, data=()) for tensor in request.inputs
    )
    return msgspec.structs.replace(request, inputs=inputs), inline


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
