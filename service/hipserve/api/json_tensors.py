"""Inference JSON that holds tensors as numbers. Those take long, so a request is read and checked without them."""

import json
import math
import re
import secrets
from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, NamedTuple

import ml_dtypes
import msgspec
import numpy as np

from hipserve.api.json_body import QUICK_JSON_BYTES, REFUSALS, as_utf8, decode_body, load_leniently
from hipserve.api.reader import too_long
from hipserve.errors import InvalidRequest
from hipserve.graph import DataType
from hipserve.graph.spelling import quote
from hipserve.protocol import DATA_TYPES, InferRequest, InferTensor

if TYPE_CHECKING:
    from hipserve.api.service import Service

REQUEST = "the request (or its first Inference-Header-Content-Length bytes)"
DATA_KEY = re.compile(rb'"data"\s*:\s*(?=\[)')
SHORTEST_TENSOR = len('{"name":"x","datatype":"FP32","shape":[],"data":[1]}')


class Numbers(NamedTuple):
    """The `data` of an input."""

    tensor: InferTensor
    values: tuple[Any, ...] | bytes  # of a long request, still as text


def decode_request(text: bytes, max_metadata_bytes: int) -> tuple[InferRequest, list[Numbers]]:
    """Each `data` is left empty in the request."""
    arrays: dict[str, bytes] = {}
    if len(text) > min(QUICK_JSON_BYTES, max_metadata_bytes):
        text, arrays = _cut_arrays(as_utf8(text, REQUEST), max_metadata_bytes)
    request = decode_body(text, InferRequest, f"{REQUEST}, with its data left out," if arrays else REQUEST)
    inputs, numbers = list(request.inputs), []
    for position, tensor in enumerate(inputs):
        if (data := tensor.data) is not None:
            inputs[position] = msgspec.structs.replace(tensor, data=())
            numbers.append(
                Numbers(inputs[position], arrays.pop(data[0], data) if data and type(data[0]) is str else data)
            )
    if arrays:  # those that no input has are ignored, like any unknown key, but must be JSON too
        _check_size(len(text) + sum(map(len, arrays.values())), max_metadata_bytes)
        for array in arrays.values():
            decode_body(array, Any, "a `data` that belongs to no input")
    return msgspec.structs.replace(request, inputs=tuple(inputs)) if numbers else request, numbers


def _cut_arrays(text: bytes, limit: int) -> tuple[bytes, dict[str, bytes]]:
    """The text with `["KEY"]` in the place of each `data` that holds only numbers, and those arrays by their keys."""
    arrays: dict[str, bytes] = {}
    rest, prefix, copied, searched = bytearray(), secrets.token_hex(8), 0, 0
    for _ in range(limit // SHORTEST_TENSOR):
        if not (found := DATA_KEY.search(text, searched, copied + limit - len(rest))):
            break
        start = searched = found.end()
        # Numbers hold no quote and no brace, so the array ends at the last bracket before the next of those.
        stop = next_quote if (next_quote := text.find(b'"', start)) >= 0 else len(text)
        stop = next_brace if (next_brace := text.find(b"}", start, stop)) >= 0 else stop
        if stop == len(text):
            raise InvalidRequest(f"{REQUEST} is cut short in the data that starts at byte {start}")
        array = text[start : text.rfind(b"]", start, stop) + 1]
        if array and (array.rfind(b"[") == 0 or array.count(b"[") == array.count(b"]")):
            arrays[key := f"{prefix}{len(arrays)}"] = array
            rest += b'%s["%s"]' % (text[copied:start], key.encode())
            copied = searched = start + len(array)
    _check_size(len(rest) + len(text) - copied, limit)
    return bytes(rest) + text[copied:], arrays


def _check_size(metadata_bytes: int, limit: int) -> None:
    if metadata_bytes > limit:
        raise too_long("the JSON apart from the numbers of its data", limit, "max_metadata_bytes")


def _check_count(tensor: InferTensor, count: int) -> None:
    # A shape this long is wrong, and its product would take long.
    if len(tensor.shape) > 64 or count != math.prod(tensor.shape):
        raise InvalidRequest(
            f"input {quote(tensor.name)} has {count} values, which is not its shape {[*tensor.shape[:64]]}"
        )


async def encode_inputs(service: "Service", inputs: Sequence[Numbers]) -> list[bytes]:
    """Only text may go to another process: what is decoded already can be nested too deeply to pickle."""
    texts = [(tensor, text) for tensor, text in inputs if isinstance(text, bytes)]
    for tensor, text in texts:
        _check_count(tensor, text.count(b",") + 1)  # nesting adds no commas
    encoded = iter(await service.convert(sum(len(text) for _, text in texts), _encode_texts, texts))
    return [next(encoded) if isinstance(values, bytes) else _encode_input(tensor, values) for tensor, values in inputs]


def _encode_texts(texts: Sequence[tuple[InferTensor, bytes]]) -> list[bytes]:
    return [_encode_input(tensor, text) for tensor, text in texts]


def _encode_input(tensor: InferTensor, given: tuple[Any, ...] | bytes) -> bytes:
    name, values = f"input {quote(tensor.name)}", given
    if (data_type := DATA_TYPES.get(tensor.datatype)) is None:
        raise InvalidRequest(f"{name} has the datatype {quote(tensor.datatype)}; the types are {', '.join(DATA_TYPES)}")
    if isinstance(given, bytes):
        try:
            values = msgspec.json.decode(given)
        except REFUSALS:
            values = load_leniently(given, f"the data of {name}")
    while (types := set(map(type, values))) == {list}:
        values = tuple(chain.from_iterable(values))  # type: ignore[arg-type]
    _check_count(tensor, len(values))
    allowed = {bool} if data_type is DataType.BOOLEAN else {int, float} if data_type.is_float else {int}
    if types - allowed:
        wrong = next(value for value in values if type(value) not in allowed)
        raise InvalidRequest(f"{name} is {tensor.datatype}, so its data cannot hold {quote(wrong)}")
    if data_type.is_integral and values:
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
        with np.errstate(invalid="ignore"):
            values = np.frombuffer(data[entry["name"]], data_type.numpy)
            values = values.astype(float) if data_type.is_float else values
        if data_type.is_float and not np.isfinite(values).all():  # msgspec would write null
            return entry | {"data": msgspec.Raw(json.dumps(values.tolist(), separators=(",", ":")))}
        return entry | {"data": values.tolist()}

    return msgspec.json.encode({"model_name": model_name, "outputs": [*map(filled, entries)]})
