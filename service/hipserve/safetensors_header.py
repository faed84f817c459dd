"""The header of a safetensors file. The library wants the whole file at once, and the service streams it."""

import json
from collections.abc import Iterable, Sequence

from msgspec import Struct

from hipserve.errors import InvalidRequest
from hipserve.protocol import Count

LENGTH_BYTES = 8
METADATA = "__metadata__"
# The protocol's name for each type. A type that is not here is U8 in a file.
DATATYPES = {
    **{f"U{bits}": f"UINT{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"INT{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"FP{bits}" for bits in (16, 32, 64)},
    **{f"F8_{form}": f"FP8_{form}" for form in ("E4M3", "E5M2", "E8M0")},
    **{f"F8_{form}FNUZ": f"FP8_{form}_FNUZ" for form in ("E4M3", "E5M2")},
    "BF16": "BF16",
    "BOOL": "BOOL",
}
DTYPES = {datatype: dtype for dtype, datatype in DATATYPES.items()}


class Entry(Struct):
    dtype: str
    shape: tuple[Count, ...]
    data_offsets: tuple[Count, Count]


def encode_header(tensors: Iterable[tuple[str, str, Sequence[int], int]]) -> bytes:
    """From the name, datatype, shape and size of each tensor, in the order of their data."""
    entries, offset = {}, 0
    for name, datatype, shape, nbytes in tensors:
        if name == METADATA:
            raise InvalidRequest(f"safetensors reserves the name {METADATA}; give the tensor another")
        entries[name] = {"dtype": DTYPES.get(datatype, "U8"), "shape": shape, "data_offsets": [offset, offset + nbytes]}
        offset += nbytes
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % LENGTH_BYTES)
    return len(text).to_bytes(LENGTH_BYTES, "little") + text
