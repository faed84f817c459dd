"""JSON from a client, decoded on the event loop. `max_metadata_bytes` bounds how long that takes."""

import json
from collections.abc import Callable
from functools import cache
from typing import Any

import msgspec

from hipserve.errors import InvalidRequest

QUICK_JSON_BYTES = 64 << 10  # the slowest way with this much holds up no other request for long
REFUSALS = (msgspec.DecodeError, RecursionError, UnicodeError)


@cache
def _decoder(kind: Any) -> Callable[[bytes], Any]:
    return msgspec.json.Decoder(kind).decode


def decode_body(text: bytes, kind: Any, what: str) -> Any:
    try:
        return _decoder(kind)(as_utf8(text, what))
    except REFUSALS as error:
        if len(text) > QUICK_JSON_BYTES:
            raise _wrong(what, error) from None
    return convert_json(load_leniently(text, what), kind, what)


def as_utf8(text: bytes, what: str) -> bytes:
    """With no byte order mark."""
    try:
        return text if (encoding := json.detect_encoding(text)) == "utf-8" else text.decode(encoding).encode()
    except UnicodeError as error:
        raise InvalidRequest(f"{what} is not JSON: {error}") from None


def load_leniently(text: bytes, what: str) -> Any:
    """Several times slower than msgspec, but it takes NaN and Infinity, and says better what it does not take."""
    try:
        return json.loads(text)
    except RecursionError:
        raise InvalidRequest(f"{what} is nested too deeply") from None
    except ValueError as error:
        raise InvalidRequest(f"{what} is not JSON: {error}") from None


def convert_json(content: Any, kind: Any, what: str) -> Any:
    try:
        return msgspec.convert(content, kind)
    except REFUSALS as error:
        raise _wrong(what, error) from None


def _wrong(what: str, error: Exception) -> InvalidRequest:
    return InvalidRequest(f"{what} is wrong: {str(error)[:300]}")
