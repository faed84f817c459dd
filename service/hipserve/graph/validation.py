"""Completes a graph and proves it consistent. Engines touch memory on the word of this module and the ops' checks."""

from __future__ import annotations

import heapq
from collections import Counter
from itertools import count
from typing import TYPE_CHECKING, NamedTuple

from hipserve.errors import InvalidGraph, TooLarge
from hipserve.graph.data_type import DataType
from hipserve.graph.node import INT32_MAX, Node
from hipserve.graph.spelling import choices
from hipserve.graph.tensor import UNKNOWN, Tensor

if TYPE_CHECKING:
    from hipserve.graph.builder import Builder

# Far past any memory, and low enough that sums of sizes in bits stay within 64-bit integers.
MAX_ELEMENTS = 2**48

_MOVES = ("identity", "view", "concat", "gather", "custom_op")


class Structure(NamedTuple):
    ordered: list[Node]
    inputs: list[Tensor]
    outputs: list[Tensor]
    labels: dict[Tensor, str]


def validate(graph: Builder) -> Structure:
    if not graph.nodes:
        raise InvalidGraph("the graph has no nodes")
    _settle_uids(graph.tensors)
    for tensor in graph.tensors:
        graph.default_type(tensor)
    writers = _find_writers(graph)
    for tensor in graph.tensors:
        if tensor not in writers:
            _check_source(tensor)
    order = _sort(graph.nodes, writers)
    for position in order:
        node = graph.nodes[position]
        node.compute_data_type = node.compute_data_type or graph.compute_data_type
        try:
            _check_node(node)
        except InvalidGraph as error:
            raise InvalidGraph(f"{_at(position, node)}: {error}") from None
    members = set(graph.tensors)
    for tensor in graph.tensors:
        _check_ragged(tensor, members, writers)
    real = [tensor for tensor in graph.tensors if not tensor.virtual and tensor.value is None]
    outputs = [tensor for tensor in real if tensor in writers]
    if not outputs:
        raise InvalidGraph("the graph has no output: every tensor that a node writes is virtual; call set_output")
    inputs = [tensor for tensor in real if tensor not in writers]
    return Structure([graph.nodes[position] for position in order], inputs, outputs, _labels(graph.tensors))


def _at(position: int, node: Node) -> str:
    return f"{node} at position {position}"


def _settle_uids(tensors: list[Tensor]) -> None:
    """Move a uid that the builder chose out of the way of one that the user set."""
    owners: dict[int, Tensor] = {}
    displaced = []
    for tensor in sorted(tensors, key=lambda tensor: "uid" in tensor.inferred):
        if not -(2**63) <= tensor.uid < 2**63:
            raise InvalidGraph(f"{tensor} needs a uid that fits int64")
        if tensor.uid not in owners:
            owners[tensor.uid] = tensor
        elif "uid" in tensor.inferred:
            displaced.append(tensor)
        else:
            raise InvalidGraph(f"{owners[tensor.uid]} and {tensor} have the same uid; each needs its own")
    for tensor, uid in zip(displaced, (uid for uid in count(1) if uid not in owners), strict=False):
        tensor.uid = uid


def _find_writers(graph: Builder) -> dict[Tensor, int]:
    members = set(graph.tensors)
    writers: dict[Tensor, int] = {}
    for position, node in enumerate(graph.nodes):
        node.refresh()
        for tensor in node.inputs + node.outputs:
            if tensor not in members:
                raise InvalidGraph(f"{_at(position, node)} uses {tensor}, which belongs to another graph")
        for tensor in node.outputs:
            if tensor in writers:
                first = _at(writers[tensor], graph.nodes[writers[tensor]])
                raise InvalidGraph(f"{tensor} is written by {first} and by {_at(position, node)}; it needs one writer")
            writers[tensor] = position
    return writers


def _sort(nodes: list[Node], writers: dict[Tensor, int]) -> list[int]:
    """Positions in topological order, the earliest that is ready first."""
    readers: list[list[int]] = [[] for _ in nodes]
    waiting = [0] * len(nodes)
    for position, node in enumerate(nodes):
        for tensor in node.inputs:
            if tensor in writers:
                readers[writers[tensor]].append(position)
                waiting[position] += 1
    ready = [position for position, pending in enumerate(waiting) if not pending]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for reader in readers[order[-1]]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)
    if len(order) == len(nodes):
        return order
    # Some nodes only wait for a cycle. Walking back from any of them ends up inside it.
    position = next(position for position, pending in enumerate(waiting) if pending)
    through: dict[int, Tensor] = {}
    while position not in through:
        through[position] = next(t for t in nodes[position].inputs if t in writers and waiting[writers[t]])
        position = writers[through[position]]
    raise InvalidGraph(f"{_at(position, nodes[position])} is on a cycle: {through[position]} depends on its output")


def _check_uint64(node: Node) -> None:
    """Integers are computed in int64, which gets the upper half of UINT64 right only where it wraps."""
    for tensor in node.inputs:
        if tensor.data_type is DataType.UINT64 and tensor is not getattr(node, "index", None) and node.op not in _MOVES:
            if node.op in ("add", "sub", "mul") and not node.outputs[0].data_type.is_float:
                continue
            raise node.wrong_type(tensor, "another type: convert it with identity, since UINT64 is meant for indices")


def _check_node(node: Node) -> None:
    if not node.compute_data_type:
        raise InvalidGraph("neither it nor the graph has a compute_data_type; float is usual")
    for tensor in node.outputs:
        if "dims" not in tensor.inferred:
            _check_dims(tensor)
    node.infer()
    for tensor in node.outputs:
        _check_result(tensor)
    node.check()
    _check_uint64(node)
    if any(tensor.ragged_offset for tensor in node.inputs + node.outputs):
        for name, tensor in node.tensors(node.input_fields + node.output_fields):
            if tensor.ragged_offset and name not in node.may_be_ragged:
                raise InvalidGraph(
                    f"{name}, {tensor}, is ragged; only attention's q, k, v, o, stats and their gradients may be"
                )


def _check_dims(tensor: Tensor) -> None:
    if tensor.dims is UNKNOWN:
        raise InvalidGraph(f"{tensor} has no dims; call set_dim")
    if min(tensor.dims, default=1) < 1:
        raise InvalidGraph(f"{tensor} has dims {list(tensor.dims)}; each must be at least 1")


def _check_layout(tensor: Tensor) -> None:
    if not tensor.data_type:
        raise InvalidGraph(f"{tensor} has no data_type, and the graph no default; use one of {choices(DataType)}")
    if len(tensor.strides) != len(tensor.dims) or min(tensor.strides, default=0) < 0:
        raise InvalidGraph(
            f"{tensor} has strides {list(tensor.strides)}; its dims {list(tensor.dims)} need one each, none negative"
        )
    if max(tensor.size, tensor.span, *tensor.strides) > MAX_ELEMENTS:
        raise TooLarge(
            f"{tensor} has dims {list(tensor.dims)} and strides {list(tensor.strides)}; "
            "the limit is 2**48 elements a tensor, and no setting raises it"
        )
    if tensor.alignment < 1 or tensor.alignment & (tensor.alignment - 1):
        raise InvalidGraph(f"{tensor} has alignment {tensor.alignment}; it must be a power of two, in bytes")


def _check_source(tensor: Tensor) -> None:
    """An input or a baked scalar."""
    _check_dims(tensor)
    _check_layout(tensor)
    if (tensor.value is not None or tensor.is_runtime_pass_by_value) and tensor.size != 1:
        raise InvalidGraph(f"{tensor} is passed by value but has dims {list(tensor.dims)}; it must hold one element")
    if tensor.value is not None:
        try:
            tensor.value = tensor.data_type.convert(tensor.value)
        except InvalidGraph as error:
            raise InvalidGraph(f"{tensor}: {error}") from None
    elif tensor.virtual:
        raise InvalidGraph(f"{tensor} is virtual, but no node writes it; an input must not be virtual")


def _check_result(tensor: Tensor) -> None:
    _check_layout(tensor)
    if tensor.value is not None or tensor.is_runtime_pass_by_value:
        raise InvalidGraph(f"it writes {tensor}, which is passed by value; only an input may be")
    if tensor.virtual:
        return
    first = 1 if tensor.ragged_offset else 0
    covered = 1
    for stride, extent in sorted(zip(tensor.strides[first:], tensor.dims[first:], strict=True)):
        if extent > 1 and stride < covered:
            raise InvalidGraph(
                f"{tensor} has dims {list(tensor.dims)} and strides {list(tensor.strides)}, which overlap or "
                "interleave; each stride of an output must pass all that the smaller ones cover"
            )
        covered += (extent - 1) * stride


def _check_ragged(tensor: Tensor, members: set[Tensor], writers: dict[Tensor, int]) -> None:
    offset, multiplier = tensor.ragged_offset, tensor.ragged_offset_multiplier
    if not 1 <= multiplier <= (INT32_MAX if offset else 1):
        raise InvalidGraph(
            f"{tensor} has ragged_offset_multiplier {multiplier}; "
            f"it must be from 1 to {INT32_MAX}, and 1 with no ragged offset"
        )
    if not offset:
        return
    if tensor.virtual or tensor.value is not None or len(tensor.dims) < 3:
        raise InvalidGraph(f"{tensor} is ragged, so it must be an input or an output of attention, and not virtual")
    if offset not in members or offset in writers or offset.ragged_offset:
        raise InvalidGraph(f"{offset} holds the ragged offsets of {tensor}, so it must be a plain input of the graph")
    dims = (tensor.dims[0] + 1, 1, 1, 1)
    if offset.dims != dims or offset.data_type not in (DataType.INT32, DataType.INT64):
        raise InvalidGraph(
            f"{offset} is {offset.data_type.name} {list(offset.dims)}; "
            f"as the ragged offsets of {tensor} it needs INT32 or INT64 {list(dims)}"
        )


def _labels(tensors: list[Tensor]) -> dict[Tensor, str]:
    uses = Counter(tensor.name for tensor in tensors)
    # A name such as "uid:7" would hide the tensor that has that uid.
    usable = {name for name, times in uses.items() if name and times == 1 and not name.startswith("uid:")}
    return {tensor: tensor.name if tensor.name in usable else f"uid:{tensor.uid}" for tensor in tensors}
