"""A FlatBuffer reader for untrusted bytes. It checks every offset, and charges what it decodes to a budget.

It descends only as the schema does, and the schema does not refer to itself.
"""

import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from hipserve.errors import InvalidGraph, TooLarge
from hipserve.graph.limits import GraphLimits
from hipserve.graph.schema import STRUCTS, TABLES, UNIONS
from hipserve.graph.spelling import member
from hipserve.graph.wire.kinds import BOUNDED, DEFAULTS, ENUMS, LAYOUTS, Record, inline_code

_UNSIGNED, _SIGNED, _VTABLE = struct.Struct("<I"), struct.Struct("<i"), struct.Struct("<HH")

_MAX_EXPANSION = 64  # keeps the work in proportion to the input

# Slots past our schema are refused, since they may change the result. These are known by name.
_LATER = {("SdpaAttributes", 41): "cu_seq_len_q_tensor_uid", ("SdpaAttributes", 42): "cu_seq_len_kv_tensor_uid"}
# These are not: a matmul's cost hints, and the tables whose additions the graph's API version announces.
_HARMLESS = {("MatmulAttributes", 3), ("MatmulAttributes", 4)}
_OPEN_ENDED = ("Graph", "SerializedGraphAndPlan")


class _Shape(NamedTuple):
    """How to read every table that shares a vtable: one unpack, then the fields that need more."""

    layout: struct.Struct
    names: list[str]
    converted: list[tuple[str, Callable[[Any], Any]]]
    followed: list[tuple[str, str, int]]  # name, kind, and the place of its offset in the table


def read(data: bytes, root: str, limits: GraphLimits) -> Record:
    try:
        return _Reader(data, limits).table(root, _UNSIGNED.unpack_from(data)[0])
    except struct.error:
        raise _damaged(f"an offset leads past its {len(data)} bytes") from None
    except UnicodeDecodeError as error:
        raise _damaged(f"the string that starts {error.object[:20]!r} is not UTF-8") from None


def _damaged(reason: str) -> InvalidGraph:
    return InvalidGraph(f"the FlatBuffer is cut short or damaged: {reason}")


def _unpack(kind: str, data: bytes, at: int = 0) -> Any:
    fields = LAYOUTS[kind].unpack_from(data, at)
    return fields if len(fields) > 1 else fields[0]


class _Reader:
    """Positions are never negative, so `unpack_from` checks the bounds of whatever it reads."""

    def __init__(self, data: bytes, limits: GraphLimits) -> None:
        self.data, self.limits = data, limits
        self.spent, self.budget = 0, min(limits.max_graph_bytes, _MAX_EXPANSION * len(data))
        self.shapes: dict[tuple[str, int], _Shape] = {}
        self.shared: dict[tuple[str, int], Any] = {}

    def table(self, table: str, at: int) -> Record:
        key = (table, at - _SIGNED.unpack_from(self.data, at)[0])
        layout, names, converted, followed = self.shapes.get(key) or self.shapes.setdefault(key, self.shape(*key))
        record = DEFAULTS[table].copy()
        record.update(zip(names, layout.unpack_from(self.data, at), strict=True))
        for name, convert in converted:
            record[name] = convert(record[name])
        for name, kind, place in followed:
            if not record[name]:
                raise _damaged(f"{table}.{name} points at itself")
            target = at + place + record[name]
            if kind in UNIONS:
                record[name + "_type"], record[name] = self.union(kind, record[name + "_type"] or 0, target)
            else:
                record[name] = self.vector(name, kind, target)
        return record

    def shape(self, table: str, vtable: int) -> _Shape:
        if vtable < 0:
            raise _damaged(f"the vtable of a {table} lies before the start")
        vtable_size, table_size = _VTABLE.unpack_from(self.data, vtable)
        if vtable_size < 4 or vtable_size % 2:
            raise _damaged(f"the vtable of a {table} has size {vtable_size}")
        self.charge(vtable_size)
        places = struct.unpack_from(f"<{vtable_size // 2 - 2}H", self.data, vtable + 4)
        fields = TABLES[table]
        if table not in _OPEN_ENDED and any(places[len(fields) :]):
            self.refuse_later_slots(table, places)

        codes, end = "<4x", 4
        names, followed = [], []
        converted: list[tuple[str, Callable[[Any], Any]]] = []
        for place, (name, kind, _) in sorted(pair for pair in zip(places, fields, strict=False) if pair[0]):
            code = inline_code(kind)
            codes += f"{place - end}x{code}"
            if place < end or (end := place + struct.calcsize("<" + code)) > table_size:
                raise _damaged(f"{table}.{name} overlaps another field or the table's end")
            names.append(name)
            if kind in ENUMS:
                converted.append((name, partial(self.enum, f"{table}.{name}", kind)))
            elif kind in STRUCTS:
                converted.append((name, partial(_unpack, kind)))
            elif code == "I" and kind != "I":
                followed.append((name, kind, place))
        return _Shape(struct.Struct(codes), names, converted, followed)

    def refuse_later_slots(self, table: str, places: tuple[int, ...]) -> None:
        for slot in range(len(TABLES[table]), len(places)):
            if places[slot] and (table, slot) not in _HARMLESS:
                name = _LATER.get((table, slot), "a field of a newer hipDNN")
                raise InvalidGraph(
                    f"a {table} sets slot {slot}, {name}, which hipserve does not honour; leave it unset"
                )

    def enum(self, field: str, kind: str, number: int) -> Any:
        try:
            return member(ENUMS[kind], number)
        except InvalidGraph as error:
            raise InvalidGraph(f"{field}: {error}") from None

    def union(self, union: str, tag: int, at: int) -> tuple[str | None, Any]:
        members = UNIONS[union]
        if tag >= len(members):
            raise InvalidGraph(f"{union} has tag {tag}, of a newer hipDNN; the known ones are 1 to {len(members) - 1}")
        if not tag:
            return None, None
        kind = members[tag]
        return kind, _unpack(kind, self.data, at) if kind in STRUCTS else self.table(kind, at)

    def vector(self, name: str, kind: str, at: int) -> Any:
        (length,) = _UNSIGNED.unpack_from(self.data, at)
        start, element = at + 4, "B" if kind == "string" else kind[1:-1]
        size = length * (struct.calcsize(element) if len(element) == 1 else 4)
        if start + size > len(self.data):
            raise _damaged(f"{name} has length {length}, which leads past its {len(self.data)} bytes")
        if name in BOUNDED:
            self.limits.enforce(BOUNDED[name][0], length, BOUNDED[name][1])
        self.charge(size)
        if element in TABLES:
            offsets = struct.unpack_from(f"<{length}I", self.data, start)
            return [self.table(element, start + 4 * index + offset) for index, offset in enumerate(offsets)]
        # Many tables may refer to one vector. Each is charged for it, but it is decoded once.
        if (kind, at) not in self.shared:
            raw = self.data[start : start + size]
            if kind == "string" and self.data[start + size : start + size + 1] != b"\0":
                raise _damaged(f"the string in {name} has no terminator")
            self.shared[kind, at] = (
                raw.decode()
                if kind == "string"
                else raw
                if element == "B"
                else struct.unpack(f"<{length}{element}", raw)
            )
        return self.shared[kind, at]

    def charge(self, size: int) -> None:
        self.spent += size
        if self.spent > self.budget:
            self.limits.enforce("max_graph_bytes", self.spent, "the graph decodes to at least {} bytes")
            raise TooLarge(
                f"shared references make the graph decode to more than the limit of {_MAX_EXPANSION} times its "
                f"{len(self.data)} bytes; write it without sharing, within --max-graph-bytes"
            )
