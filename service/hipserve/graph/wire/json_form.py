"""hipDNN's JSON form. We write it as hipDNN does, and read a node's fields from whichever group holds them."""

import json
import re
from collections.abc import Callable, Iterable
from enum import IntEnum
from typing import Any
from uuid import UUID

from hipserve.errors import InvalidGraph
from hipserve.graph.limits import GraphLimits
from hipserve.graph.node import Node, Output
from hipserve.graph.schema import STRUCTS, TABLES, UNIONS
from hipserve.graph.spelling import quote
from hipserve.graph.wire.json_values import as_object, parse, typed
from hipserve.graph.wire.kinds import BOUNDED, DEFAULTS, Record

Object = dict[str, Any]

_GROUPS = ("inputs", "outputs", "parameters", "attributes")
_OLD_KEYS = {
    "compute_type": "compute_data_type",
    "intermediate_type": "intermediate_data_type",
    "io_type": "io_data_type",
}
_VERSION_KEYS = ("major", "minor", "patch")
_PLACEHOLDER = re.compile(rb'"(\$\{case\.[\w.]{1,100}\})"')

# Where hipDNN puts a node's fields. Tensors go under "inputs" and "outputs", and the rest on the node, except:
_UNGROUPED = ("ReductionAttributes", "ResampleFwdAttributes", "ResampleBwdAttributes", "CustomOpAttributes")
_SETTINGS_GROUP = {
    "PointwiseAttributes": "inputs",
    "ConvolutionFwdAttributes": "parameters",
    "ConvolutionBwdAttributes": "parameters",
    "ConvolutionWrwAttributes": "parameters",
    "SdpaAttributes": "attributes",
    "SdpaBackwardAttributes": "parameters",
}
# hipDNN's reader wants these tables' unset fields as null, and those of the others left out.
_WRITES_NULL = ("Batchnorm", "Pointwise", "Layernorm", "Sdpa")
_UPPER_CASE = ("ConvMode", "DiagonalAlignment", "AttentionImplementation", "NormFwdPhase")

# The fields that are one JSON value: scalars, strings and vectors of scalars.
_NESTED = {"tag", *TABLES, *UNIONS, *STRUCTS}
_PLAIN = {
    table: [(name, kind) for name, kind, _ in fields if kind.strip("[]") not in _NESTED]
    for table, fields in TABLES.items()
}
_MEMBERS = {union: {name.lower(): name for name in members[1:]} for union, members in UNIONS.items()}


def read(data: bytes, limits: GraphLimits) -> Record:
    document = as_object("the graph", parse(data, limits))
    try:
        return _read_graph(document, limits)
    except InvalidGraph:
        if placeholder := _PLACEHOLDER.search(data.replace(b"\0", b"")):
            raise InvalidGraph(
                f"this is a template with placeholders such as {placeholder[1].decode()}; "
                "fill them in from a case of its sweep.json"
            ) from None
        raise


def _read_graph(document: Object, limits: GraphLimits) -> Record:
    for key in ("nodes", "tensors"):
        if type(document.get(key)) is not list:
            raise InvalidGraph(f'the JSON has no array "{key}"; a graph has "nodes" and "tensors"')
    _bound(document, limits)
    graph = _read_table("Graph", _renamed(document))
    graph["tensors"] = _each("tensors", document, lambda tensor: _read_tensor(tensor, limits))
    graph["nodes"] = _each("nodes", document, _read_node)
    if (version := document.get(key := "min_required_engine_api_version")) is not None:
        graph[key] = tuple(typed(f"{key}.{part}", "I", as_object(key, version).get(part, 0)) for part in _VERSION_KEYS)
    if document.get("id") is not None:
        try:
            graph["id"] = UUID(typed("id", "string", document["id"])).bytes
        except ValueError:
            raise InvalidGraph(f"id is {quote(document['id'])}; it needs a UUID, or leave it out") from None
    return graph


def _bound(source: Object, limits: GraphLimits) -> None:
    for key, (limit, words) in BOUNDED.items():
        if type(source.get(key)) is list:
            limits.enforce(limit, len(source[key]), words)


def _renamed(source: Object) -> Object:
    return {new: source[old] for old, new in _OLD_KEYS.items() if old in source} | source


def _each(key: str, document: Object, read_one: Callable[[Object], Record]) -> list[Record]:
    records: list[Record] = []
    for source in document[key]:
        try:
            records.append(read_one(as_object("it", source)))
        except InvalidGraph as error:
            name = f" ({quote(source['name'])})" if type(source) is dict and source.get("name") else ""
            raise InvalidGraph(f"{key}[{len(records)}]{name}: {error}") from None
    return records


def _read_table(table: str, source: Object, required: Iterable[str] = ()) -> Record:
    for name in required:
        if source.get(name) is None:
            raise InvalidGraph(f'"{name}" is missing')
    record = DEFAULTS[table].copy()
    for name, kind in _PLAIN[table]:
        if (value := source.get(name)) is not None:
            record[name] = typed(name, kind, value)
    return record


def _read_tag(key: str, union: str, source: Object) -> str:
    tag = source.get(key)
    if type(tag) is not str or tag.lower() not in _MEMBERS[union]:
        raise InvalidGraph(f"{key} is {quote(tag)}; use one of {', '.join(UNIONS[union][1:])}")
    return _MEMBERS[union][tag.lower()]


def _read_tensor(source: Object, limits: GraphLimits) -> Record:
    _bound(source, limits)
    tensor = _read_table("TensorAttributes", source, ("uid", "dims"))
    if source.get("value") is not None or source.get("value_type") not in (None, "NONE", "none"):
        tag = tensor["value_type"] = _read_tag("value_type", "TensorValue", source)
        tensor["value"] = typed("value", STRUCTS[tag][0], source.get("value"))
    return tensor


def _read_node(source: Object) -> Record:
    table = _read_tag("type", "NodeAttributes", source)
    defaults = DEFAULTS[table]
    fields: Object = {}
    for group in (source, *(as_object(key, source[key]) for key in _GROUPS if source.get(key) is not None)):
        for key, value in group.items():
            if value is None:
                continue
            if key not in defaults:
                if key.endswith("_tensor_uid") and value != []:
                    raise InvalidGraph(f"{quote(key)} is set, which hipserve does not honour in {table}; leave it out")
            elif (first := fields.setdefault(key, value)) is not value and first != value:
                raise InvalidGraph(f"{key} is given twice, as {quote(first)} and {quote(value)}; give it once")
    # In a FlatBuffer a missing uid means 0. Here it is a mistake.
    required = (name for name, default in defaults.items() if default == 0 and name.endswith("_tensor_uid"))
    attributes = _read_table(table, fields, required)
    return _read_table("Node", _renamed(source)) | {"attributes_type": table, "attributes": attributes}


def write(graph: Record) -> str:
    document = _write_table("Graph", graph)
    key = "min_required_engine_api_version"
    document[key] = dict(zip(_VERSION_KEYS, graph[key], strict=True))
    if graph["id"]:
        document["id"] = str(UUID(bytes=graph["id"]))
    # One line for each tensor and node keeps a file readable, and its diffs small.
    parts = [f"{json.dumps(key)}: {json.dumps(value)}" for key, value in document.items()]
    for key, write_one in (("tensors", _write_tensor), ("nodes", _write_node)):
        lines = ",\n    ".join(json.dumps(write_one(record)) for record in graph[key])
        parts.append(f'"{key}": [\n    {lines}\n  ]')
    return "{\n  " + ",\n  ".join(parts) + "\n}\n"


def _write_table(table: str, record: Record, nulls: bool = False) -> Object:
    present = ((name, kind) for name, kind in _PLAIN[table] if nulls or record[name] is not None)
    return {name: _spell(table, kind, record[name]) for name, kind in present}


def _spell(table: str, kind: str, value: Any) -> Any:
    if not isinstance(value, IntEnum):
        return list(value) if isinstance(value, bytes) else value
    if table == "LayernormAttributes":
        return int(value)
    if kind == "ReductionMode":
        return value.name.lower().removesuffix("_op")
    return value.name if kind in _UPPER_CASE else value.name.lower()


def _write_tensor(tensor: Record) -> Object:
    baked = {key: tensor[key] for key in ("value_type", "value") if tensor["value_type"]}
    return _write_table("TensorAttributes", tensor) | baked


def _write_node(node: Record) -> Object:
    table = node["attributes_type"]
    document = _write_table("Node", node) | {"type": table}
    values = _write_table(table, node["attributes"], nulls=table.startswith(_WRITES_NULL))
    if table in _UNGROUPED:
        return document | values
    for field in Node.by_wire_name[table].declared:
        if field.wire in values:
            group = "outputs" if field.type is Output else "inputs" if field.is_tensor else _SETTINGS_GROUP.get(table)
            (document.setdefault(group, {}) if group else document)[field.wire] = values[field.wire]
    return document
