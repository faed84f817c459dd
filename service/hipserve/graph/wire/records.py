"""Between a graph and its record, driven by the ops' declarations."""

import json
from collections.abc import Callable
from dataclasses import MISSING
from typing import Any

from hipserve.errors import InvalidGraph
from hipserve.graph.builder import Builder
from hipserve.graph.limits import GraphLimits
from hipserve.graph.node import Field, Node
from hipserve.graph.ops.custom import CustomOp
from hipserve.graph.schema import TABLES
from hipserve.graph.spelling import quote
from hipserve.graph.tensor import Tensor
from hipserve.graph.wire import scalars
from hipserve.graph.wire.json_values import as_object, parse, typed
from hipserve.graph.wire.kinds import Record

API_VERSION = (1, 4, 0)  # the newest of hipDNN's engine API that we know

_MAX_CUSTOM_DATA = 4096
_GRAPH_FIELDS = ("compute_data_type", "intermediate_data_type", "io_data_type", "preferred_engine_id", "id")
_TENSOR_FIELDS = ("uid", "data_type", "virtual", "is_runtime_pass_by_value", "alignment", "ragged_offset_multiplier")


def from_graph(graph: Builder) -> Record:
    engine = graph.preferred_engine_id
    return {name: getattr(graph, name) for name in _GRAPH_FIELDS} | {
        "name": graph.name,
        "preferred_engine_id": None if engine is None else scalars.signed(engine),
        "is_override_shape_enabled": False,
        "min_required_engine_api_version": (1, max(map(_minor_version, graph.tensors)), 0),
        "tensors": [_from_tensor(tensor) for tensor in graph.tensors],
        "nodes": [_from_node(node) for node in graph.nodes],
    }


def _minor_version(tensor: Tensor) -> int:
    if tensor.ragged_offset_multiplier != 1:
        return 4
    if tensor.ragged_offset or tensor.alignment != 16:
        return 3
    return 2 if tensor.is_runtime_pass_by_value else 0


def _from_tensor(tensor: Tensor) -> Record:
    record = {name: getattr(tensor, name) for name in (*_TENSOR_FIELDS, "name", "dims", "strides")}
    record["value_type"], record["value"] = scalars.encode(tensor)
    record["ragged_offset_tensor_uid"] = tensor.ragged_offset.uid if tensor.ragged_offset else None
    return record


def _from_node(node: Node) -> Record:
    if node.wire_name not in TABLES:
        node = _as_custom_op(node)
    attributes = {}
    for field in node.declared:
        value = getattr(node, field.name)
        if field.is_tensor and value is not None:
            value = tuple(tensor.uid for tensor in value) if field.many else value.uid
        attributes[field.wire] = value
    return {
        "name": node.name,
        "compute_data_type": node.compute_data_type,
        "attributes_type": node.wire_name,
        "attributes": attributes,
    }


def _as_custom_op(node: Node) -> CustomOp:
    settings = {field.name: getattr(node, field.name) for field in node.declared if not field.is_tensor}
    return CustomOp(
        name=node.name,
        compute_data_type=node.compute_data_type,
        custom_op_id=node.wire_name,
        input_tensors=node.inputs,
        output_tensors=node.outputs,
        data=json.dumps(settings).encode(),
    )


def fill(graph: Builder, record: Record, limits: GraphLimits) -> None:
    """Give an empty graph the contents of a record."""
    if record["is_override_shape_enabled"]:
        raise InvalidGraph("is_override_shape_enabled is set, but a plan has fixed shapes; post a graph for each shape")
    if (version := record["min_required_engine_api_version"] or ())[:2] > API_VERSION[:2]:
        needed, known = (".".join(map(str, parts)) for parts in (version, API_VERSION))
        raise InvalidGraph(f"min_required_engine_api_version is {needed}; hipserve reads graphs up to {known}")
    vars(graph).update({name: record[name] for name in _GRAPH_FIELDS}, name=record["name"] or "")
    sources = record["tensors"] or ()
    graph.tensors = [_to_tensor(graph, source) for source in sources]
    by_uid = {tensor.uid: tensor for tensor in graph.tensors}

    def find(field: str, uid: int) -> Tensor:
        if uid not in by_uid:
            raise InvalidGraph(f"{field} is {uid}, but no tensor has that uid")
        return by_uid[uid]

    for tensor, source in zip(graph.tensors, sources, strict=True):
        if (uid := source["ragged_offset_tensor_uid"]) is not None:
            tensor.ragged_offset = find(f"ragged_offset_tensor_uid of {tensor}", uid)
    for position, source in enumerate(record["nodes"] or ()):
        try:
            graph.nodes.append(_to_node(source, find, limits))
        except InvalidGraph as error:
            name = f" {quote(source['name'])}" if source["name"] else ""
            raise InvalidGraph(f"node{name} at position {position}: {error}") from None


def _to_tensor(graph: Builder, record: Record) -> Tensor:
    tensor = Tensor(
        name=record["name"] or "",
        dims=record["dims"] or (),
        strides=record["strides"] or (),
        on_change=graph.changed,
        **{name: record[name] for name in _TENSOR_FIELDS},
    )
    graph.default_type(tensor)
    if record["value_type"]:
        tensor.value = scalars.decode(tensor, record["value_type"], record["value"])
        tensor.strides = tensor.strides or (1,) * len(tensor.dims)
    elif tensor.virtual and not tensor.strides:
        tensor.inferred = frozenset({"strides"})
    return tensor


def _to_node(record: Record, find: Callable[[str, int], Tensor], limits: GraphLimits) -> Node:
    attributes = record["attributes"]
    if attributes is None:
        raise InvalidGraph(
            "it has no attributes in slot 3. That is the Node layout of hipDNN before late October 2025; "
            "write the graph with a newer hipDNN, or as JSON"
        )
    kind = Node.by_wire_name[record["attributes_type"]]
    fields = {"name": record["name"] or "", "compute_data_type": record["compute_data_type"]}
    for field in kind.declared:
        value = attributes[field.wire]
        if field.many:
            value = tuple(find(field.wire, uid) for uid in value or ()) if field.is_tensor else value or ()
        elif value is not None and field.is_tensor:
            value = find(field.wire, value)
        elif value is None and not field.optional:
            value = field.type()
        fields[field.name] = value
    node: Node = kind(**fields)
    if isinstance(node, CustomOp) and node.custom_op_id in Node.by_wire_name and node.custom_op_id not in TABLES:
        return _from_custom_op(node, limits)
    return node


def _from_custom_op(custom: CustomOp, limits: GraphLimits) -> Node:
    kind = Node.by_wire_name[custom.custom_op_id]
    where = f"the data of {custom.custom_op_id}"
    if len(custom.data) > _MAX_CUSTOM_DATA:
        raise InvalidGraph(
            f"{where} has {len(custom.data)} bytes; it needs a JSON object of {_MAX_CUSTOM_DATA} at most"
        )
    settings = as_object(where, parse(custom.data or b"{}", limits))
    fields = _spread(kind.input_fields, custom.input_tensors, f"{custom.custom_op_id} has {{}} inputs")
    fields |= _spread(kind.output_fields, custom.output_tensors, f"{custom.custom_op_id} has {{}} outputs")
    for field in kind.declared:
        if field.is_tensor:
            continue
        if settings.get(field.name) is not None:
            fields[field.name] = typed(field.name, "[q]" if field.many else "q", settings[field.name])
        elif kind.__dataclass_fields__[field.name].default is MISSING:
            raise InvalidGraph(f'{where} has no "{field.name}"')
    node: Node = kind(name=custom.name, compute_data_type=custom.compute_data_type, **fields)
    return node


def _spread(fields: tuple[Field, ...], tensors: tuple[Tensor, ...], words: str) -> dict[str, Any]:
    if fields[0].many:
        return {fields[0].name: tensors}
    if len(tensors) != len(fields):
        raise InvalidGraph(f"{words.format(len(tensors))}; it needs {', '.join(field.name for field in fields)}")
    return {field.name: tensor for field, tensor in zip(fields, tensors, strict=True)}
