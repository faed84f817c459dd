"""A FlatBuffer writer. It works front to back, each table before what it refers to, with one pack for each table."""

import struct
from typing import Any, NamedTuple

from hipserve.graph.schema import STRUCTS, TABLES, UNIONS
from hipserve.graph.wire.kinds import LAYOUTS, Record, inline_code

_UNSIGNED = struct.Struct("<I")
_ALIGNMENT = 8  # of every table's fields and every vector's elements, which satisfies any type


class _Shape(NamedTuple):
    vtable: int
    layout: struct.Struct
    fields: list[tuple[str, str, int, bool]]  # name, kind, place in the table, and whether it is an offset


def write(record: Record, root: str, identifier: bytes = b"") -> bytes:
    writer = _Writer()
    writer.out += bytes(4) + identifier
    writer.point(0, writer.table(root, record))
    return bytes(writer.out)


def _pack(kind: str, value: Any) -> bytes:
    return LAYOUTS[kind].pack(*value if isinstance(value, tuple) else (value,))


def _alignment(kind: str) -> int:
    return STRUCTS[kind][1] if kind in STRUCTS else struct.calcsize(inline_code(kind))


class _Writer:
    def __init__(self) -> None:
        self.out = bytearray()
        self.shapes: dict[tuple[str, tuple[int, ...]], _Shape] = {}

    def start(self, header: int = 4) -> int:
        """Pad so that what follows a header is aligned."""
        self.out += bytes(-(len(self.out) + header) % _ALIGNMENT)
        return len(self.out)

    def point(self, place: int, target: int) -> None:
        _UNSIGNED.pack_into(self.out, place, target - place)

    def table(self, table: str, record: Record) -> int:
        slots = tuple(slot for slot, (name, _, default) in enumerate(TABLES[table]) if record[name] != default)
        key = (table, slots)
        vtable, layout, fields = self.shapes.get(key) or self.shapes.setdefault(key, self.shape(*key))
        at = self.start()
        values = [0 if refers else self.inline(table, name, kind, record[name]) for name, kind, _, refers in fields]
        self.out += layout.pack(at - vtable, *values)
        for name, kind, place, refers in fields:
            if refers:
                self.point(at + place, self.child(record[name + "_type"] if kind in UNIONS else kind, record[name]))
        return at

    def shape(self, table: str, slots: tuple[int, ...]) -> _Shape:
        """Write a vtable. The widest fields go first, so none needs padding."""
        places, codes, fields = [0] * (max(slots, default=-1) + 1), "<i", []
        for slot in sorted(slots, key=lambda slot: -_alignment(TABLES[table][slot][1])):
            name, kind, _ = TABLES[table][slot]
            places[slot] = struct.calcsize(codes)
            codes += inline_code(kind)
            fields.append((name, kind, places[slot], inline_code(kind) == "I" and kind != "I"))
        vtable = self.start()
        self.out += struct.pack(f"<{len(places) + 2}H", 4 + 2 * len(places), struct.calcsize(codes), *places)
        return _Shape(vtable, struct.Struct(codes), fields)

    def inline(self, table: str, name: str, kind: str, value: Any) -> Any:
        if kind == "tag":
            union = next(kind for field, kind, _ in TABLES[table] if field + "_type" == name)
            return UNIONS[union].index(value)
        return _pack(kind, value) if kind in STRUCTS else value

    def child(self, kind: str, value: Any) -> int:
        if kind in TABLES:
            return self.table(kind, value)
        if kind in STRUCTS:
            at = self.start(header=0)
            self.out += _pack(kind, value)
            return at
        at, element = self.start(), kind[1:-1]
        if kind == "string":
            text = value.encode()
            self.out += _UNSIGNED.pack(len(text)) + text + b"\0"
        elif element in TABLES:
            self.out += _UNSIGNED.pack(len(value)) + bytes(4 * len(value))
            for index, record in enumerate(value):
                self.point(at + 4 + 4 * index, self.table(element, record))
        else:
            self.out += struct.pack(f"<I{len(value)}{element}", len(value), *value)
        return at
