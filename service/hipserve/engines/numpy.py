"""The CPU engine, one node a step, and the same kernels in float64 as the reference for every other engine."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from enum import Enum
from functools import cache
from typing import Any

import numpy as np

from hipserve import graph as graphs
from hipserve.engines.contract import Check, Declined, Engine, Launch, Operand, Slot, Source
from hipserve.engines.dataflow import Dataflow
from hipserve.errors import InvalidRequest, UnsupportedGraph
from hipserve.graph import Batchnorm, CustomOp, DataType, Graph, Node, Pointwise, Reduction, Tensor
from hipserve_kernels import BadIndex
from hipserve_kernels.numpy import KERNELS
from hipserve_kernels.numpy.memory import Ragged

DERIVED = ("axes", "band", "block_axis", "blocks", "groups", "key_length", "scale_value")
INTEGER_MODES = {
    *("ABS", "ADD", "ADD_SQUARE", "BINARY_SELECT", "CEIL", "DIV", "FLOOR", "MAX_OP", "MIN_OP", "MUL", "NEG", "SUB"),
    *("CMP_EQ", "CMP_GE", "CMP_GT", "CMP_LE", "CMP_LT", "CMP_NEQ", "LOGICAL_AND", "LOGICAL_NOT", "LOGICAL_OR"),
    *("RELU_FWD", "RELU_BWD", "AMAX", "AVG", "MUL_NO_ZEROS", "NORM1"),
}
SUMS_OF_PRODUCTS = ("Convolution", "Matmul", "Moe", "ScatterAdd")


class NumpyEngine(Engine):
    name = "NUMPY"

    def claim(self, root: Node, flow: Dataflow) -> Sequence[Node] | Declined:
        if flow.target.backend != "cpu":
            return Declined(f"runs on the cpu device only, not on {flow.target.name}")
        return _foreign(root) or [root]

    def lower(self, nodes: Sequence[Node], flow: Dataflow) -> Iterator[Sequence[Launch]]:
        (node,) = nodes
        args: list[Slot | Operand] = []

        def place(tensor: Tensor) -> dict[str, Any]:
            if tensor.value is not None:
                return {"dtype": _name(tensor.data_type), "dims": tensor.dims, "value": tensor.value}
            offsets = tensor.ragged_offset
            ragged = (flow.operand(offsets), tensor.ragged_offset_multiplier) if offsets else None
            return _place(flow.operand(tensor), tensor in written, ragged, args)

        written = node.outputs
        tensors, attributes = _fields(node)
        places = {name: place(t) if isinstance(t, Tensor) else list(map(place, t)) for name, t in tensors.items()}
        source = _source(type(node).__name__, places, attributes, compute_type(node), len(args))
        yield [Launch(source, (1, 1, 1), args, _in_place(node, flow))]


def relayout(
    operand: Operand, to_layout: bool, row_major: Slot, ragged: tuple[Operand, int] | None, check: Check
) -> Launch:
    """Copy between a tensor's memory and the form in which it travels. Bad offsets raise, so `check` goes unused."""
    args: list[Slot | Operand] = []
    laid_out = _place(operand, to_layout, ragged, args)
    strides = graphs.row_major(operand.dims)
    plain = {"dtype": laid_out["dtype"], "dims": operand.dims, "strides": strides, "argument": len(args)}
    places = {"x": plain, "y": laid_out} if to_layout else {"x": laid_out, "y": plain}
    return Launch(_source("Copy", places, {}, laid_out["dtype"], len(args) + 1), (1, 1, 1), [*args, row_major])


def reference(graph: Graph, inputs: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The outputs for these logical arrays. Each node computes in float64 and rounds once, to its tensors' types."""
    values = {}
    for tensor in graph.inputs:
        label = next((key for key in (graph.label(tensor), f"uid:{tensor.uid}") if key in inputs), None)
        if label is None or np.size(inputs[label]) != tensor.size:
            found = "missing" if label is None else f"of shape {np.shape(inputs[label])}"
            raise InvalidRequest(f"input {tensor} is {found}; it must have the shape {tensor.dims}")
        values[tensor] = np.asarray(inputs[label], tensor.data_type.numpy).reshape(tensor.dims)
    readers = Counter(tensor for node in graph.nodes for tensor in node.inputs)
    for node in graph.ordered:
        if declined := _foreign(node):
            raise UnsupportedGraph(f"{node} has no reference: {declined.reason}")
        values.update({tensor: np.empty(tensor.dims, tensor.data_type.numpy) for tensor in node.outputs})
        evaluate(node, values, node.outputs)
        readers.subtract(node.inputs)
        for tensor in node.inputs:
            if tensor.virtual and not readers[tensor]:
                values.pop(tensor, None)
    return {graph.label(tensor): values[tensor] for tensor in graph.outputs}


def evaluate(node: Node, values: Mapping[Tensor, np.ndarray], written: Sequence[Tensor], kernel: str = "") -> None:
    """Run a node's kernel, or another that takes the same fields, on logical arrays in float64."""
    batches: dict[Tensor, Ragged] = {}

    def array(tensor: Tensor) -> np.ndarray:
        if tensor.value is not None:
            return np.full(tensor.dims, tensor.value, tensor.data_type.numpy)
        if tensor.ragged_offset:
            offsets, multiplier = values[tensor.ragged_offset], tensor.ragged_offset_multiplier
            batches[tensor] = Ragged(offsets, multiplier, tensor.dims, tensor.strides)
            if tensor not in written:
                return batches[tensor].clear(values[tensor].copy())
        return values[tensor]

    tensors, attributes = _fields(node)
    dtype = np.dtype(np.int64 if compute_type(node) == "int64" else np.float64)
    try:
        arrays = {name: array(t) if isinstance(t, Tensor) else list(map(array, t)) for name, t in tensors.items()}
        ragged = {name: batches[t] for name, t in tensors.items() if t in batches}
        with np.errstate(all="ignore"):
            KERNELS[kernel or type(node).__name__](**arrays, **attributes, dtype=dtype, ragged=ragged)
    except BadIndex as error:
        raise InvalidRequest(f"{node}: {error}") from None
    for tensor in batches.keys() & written:
        batches[tensor].clear(values[tensor])


def compute_type(node: Node) -> str:
    integers = not any(tensor.data_type.is_float for tensor in node.inputs)
    if integers and isinstance(node, Pointwise | Reduction) and _closed_over_integers(node):
        return "int64"
    if integers and type(node).__name__.startswith(SUMS_OF_PRODUCTS):
        # BLAS is far faster, and float64 holds every sum of products of bytes exactly. But it saturates, not wraps.
        result = node.outputs[0].data_type
        fits = result.is_float or result in (DataType.INT32, DataType.INT64)
        return "float64" if fits and all(tensor.data_type.bits <= 8 for tensor in node.inputs[:2]) else "int64"
    operands = [*(tensor for tensor in node.inputs if tensor.size > 1), *node.outputs]
    types = [node.compute_data_type, *(tensor.data_type for tensor in operands)]
    return "float64" if DataType.DOUBLE in types else "float32"


def _closed_over_integers(node: Pointwise | Reduction) -> bool:
    if isinstance(node, Reduction):
        mode, clips = node.mode.name, []
    else:
        mode, clips = node.operation.name, [node.relu_lower_clip, node.relu_upper_clip, node.relu_lower_clip_slope]
    if mode in ("DIV", "AVG"):
        return not node.outputs[0].data_type.is_float
    whole = all(clip is None or (abs(clip) < 2**63 and clip == int(clip)) for clip in clips)
    return mode in INTEGER_MODES and (whole or not mode.startswith("RELU"))


def _foreign(node: Node) -> Declined | None:
    if isinstance(node, CustomOp):
        return Declined(f"knows only the hipserve.* custom ops; {node.custom_op_id!r} needs an engine of its own")
    return None


@cache
def _field_names(wire_name: str) -> list[str]:
    kind = Node.by_wire_name[wire_name]
    return [field.name for field in kind.declared] + [name for name in DERIVED if hasattr(kind, name)]


def _fields(node: Node) -> tuple[dict[str, Any], dict[str, Any]]:
    """The tensors and the other attributes that are set, by the names that kernels take them under."""
    tensors, attributes = {}, {}
    for name in _field_names(node.wire_name):
        value = getattr(node, name)
        if isinstance(value, Tensor) or (isinstance(value, tuple) and value and isinstance(value[0], Tensor)):
            tensors[name] = value
        elif value is not None:
            attributes[name] = value.name if isinstance(value, Enum) else value
    return tensors, attributes


@cache
def _name(data_type: DataType) -> str:
    return data_type.numpy.name


def _place(
    operand: Operand, written: bool, ragged: tuple[Operand, int] | None, args: list[Slot | Operand]
) -> dict[str, Any]:
    """Describe an operand to a kernel, and add its memory to `args`."""
    place: dict[str, Any] = {"dtype": _name(operand.data_type), "dims": operand.dims, "strides": operand.strides}
    place |= {"argument": len(args), "written": written}
    packed = operand.data_type.bits < 8
    args.append(operand.slot if packed else operand)
    if packed:
        place |= {"packed_bits": operand.data_type.bits, "offset": operand.offset}
    if ragged:
        place["ragged"] = _place(ragged[0], False, None, args), ragged[1]
    return place


def _source(kernel: str, tensors: dict[str, Any], attributes: dict[str, Any], dtype: str, arguments: int) -> Source:
    # The standard library's JSON keeps infinities and NaN.
    text = json.dumps({"kernel": kernel, "dtype": dtype, "tensors": tensors, "attributes": attributes})
    return Source("numpy", kernel, text, ("*u8",) * arguments)


def _in_place(node: Node, flow: Dataflow) -> list[tuple[Slot, Slot]]:
    if isinstance(node, Batchnorm) and node.next_running_mean and node.next_running_variance:
        pairs = [
            (node.next_running_mean, node.prev_running_mean),
            (node.next_running_variance, node.prev_running_variance),
        ]
    elif isinstance(node, Pointwise):
        pairs = [(node.out_0, read) for read in node.inputs]
    else:
        return []
    reads = {
        tensor: flow.operand(tensor) for tensor in node.inputs if tensor.value is None and not tensor.ragged_offset
    }
    found = []
    for written, read in pairs:
        if read in reads and not written.ragged_offset:
            out, slot = flow.operand(written), reads[read].slot
            layout = out.data_type, out.dims, out.strides, out.offset
            if all((o.data_type, o.dims, o.strides, o.offset) == layout for o in reads.values() if o.slot is slot):
                found.append((out.slot, slot))
    return found
