"""What the codecs need to know about the kinds of field in the schema."""

import struct
from enum import IntEnum
from typing import Any

from hipserve.graph import enums
from hipserve.graph.data_type import DataType
from hipserve.graph.schema import STRUCTS, TABLES

# A table's fields by their wire names. Enums are members, a union's tag is its member's name, a struct is a tuple
# (or its one field), a vector of bytes is bytes, and what is absent is None.
Record = dict[str, Any]

ENUMS: dict[str, type[IntEnum]] = {"DataType": DataType} | {
    name: enum for name, enum in vars(enums).items() if isinstance(enum, type) and enum is not IntEnum
}

LAYOUTS = {name: struct.Struct("<" + codes) for name, (codes, _) in STRUCTS.items()}

DEFAULTS: dict[str, Record] = {
    table: {name: ENUMS[kind](default) if kind in ENUMS else default for name, kind, default in fields}
    for table, fields in TABLES.items()
}

# The limit on the length of each vector that has one, and the words for it.
BOUNDED = {
    "nodes": ("max_nodes", "the graph has {} nodes"),
    "tensors": ("max_tensors", "the graph has {} tensors"),
    "dims": ("max_rank", "a tensor has rank {}"),
    "strides": ("max_rank", "a tensor has {} strides"),
}


def inline_code(kind: str) -> str:
    """The `struct` code of what a table itself holds for a field: a scalar, a struct's bytes or an offset."""
    if kind in STRUCTS:
        return f"{LAYOUTS[kind].size}s"
    return "b" if kind in ENUMS else "B" if kind == "tag" else kind if len(kind) == 1 else "I"
