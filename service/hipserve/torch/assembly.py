"""Makes a graph of the nodes that some outputs need, each of them once."""

from collections.abc import Hashable, Iterable, Mapping
from typing import Any, NamedTuple

import torch

from hipserve.client.layout import as_array, data_type_of
from hipserve.graph import DataType, Graph, Matmul, Tensor, View, row_major
from hipserve.torch.values import Constant, Dims, Input, Op, Result, Value, made_by, reshaped_from


class Output(NamedTuple):
    value: Value
    replaces: Input | None = None  # the input whose memory and layout it takes


class Assembly:
    """`graph`, and the `constants` among its inputs."""

    def __init__(self, outputs: Mapping[str, Output]) -> None:
        self.graph = Graph()
        self.constants: dict[str, torch.Tensor] = {}
        self._sources: dict[Hashable, Tensor] = {}  # inputs and constants
        self._results: dict[tuple[Op, str], Tensor] = {}
        self._nodes: dict[Hashable, dict[str, Tensor]] = {}
        ops = _weights_read_first(_needed(output.value for output in outputs.values()))
        self._port_dims = _port_dims(ops, outputs.values())
        for op in ops:
            self._emit(op)
        for name, output in outputs.items():
            self._expose(name, output)
        self._drop_unread_outputs()

    def _tensor(self, value: Value) -> Tensor:
        if isinstance(value, Result):
            return self._results[value.op, value.slot]
        if value not in self._sources:
            self._sources[value] = self._constant(value) if isinstance(value, Constant) else self._input(value)  # type: ignore[arg-type]
        return self._sources[value]

    def _input(self, value: Input) -> Tensor:
        strides = None if value in self._port_dims else value.strides or None
        dims = self._port_dims.get(value, value.dims) or (1,)
        return self.graph.tensor(value.name, dims, strides, data_type_of(value.dtype))

    def _constant(self, value: Constant) -> Tensor:
        data, data_type = value.varying.data, data_type_of(value.dtype)
        dims = tuple(data.shape) or (1,)
        key = data_type, dims, as_array(data).tobytes()
        if key not in self._sources:
            if data.numel() == 1:
                self._sources[key] = self.graph.scalar(data.item(), data_type).set_dim(dims)
            else:
                self.constants[name := f"constant {len(self.constants)}"] = data
                self._sources[key] = self.graph.tensor(name, dims, None, data_type)
        if data.shape == value.dims:
            return self._sources[key]
        strides = [stride if extent > 1 else 0 for extent, stride in zip(dims, row_major(dims), strict=True)]
        return self.graph.view(self._sources[key], value.dims, strides)

    def _emit(self, op: Op) -> None:
        fields = {name: self._argument(value) for name, value in op.fields.items()}
        shapes = {slot: (tuple(dims) or (1,), data_type_of(dtype)) for slot, (dims, dtype) in op.outputs.items()}
        if op.kind is View:
            fields["strides"] = fields["strides"] or (0,)
            if fields["x"].dims == shapes["y"][0] and reshaped_from(Result(*op.outputs["y"], op, "y")):
                self._results[op, "y"] = fields["x"]
                return
        key = op.kind, *fields.items(), *shapes.items()
        if key not in self._nodes:
            self._nodes[key] = outputs = {slot: self.graph.virtual(*shape) for slot, shape in shapes.items()}
            self.graph.add_node(op.kind, name="", compute_data_type=_compute_type(op), **fields, **outputs)
        self._results |= {(op, slot): tensor for slot, tensor in self._nodes[key].items()}

    def _argument(self, value: Any) -> Any:
        if isinstance(value, tuple | list):
            return tuple(map(self._argument, value))
        return self._tensor(value) if isinstance(value, Value) else value

    def _expose(self, name: str, output: Output) -> None:
        value, old = output
        tensor = self._tensor(reshaped_from(value) or value if old in self._port_dims else value)
        if not tensor.virtual:
            tensor = self.graph.view(tensor, tensor.dims)
        strides = old.strides if old and old not in self._port_dims else None
        tensor.set_output(True).set_name(name).set_stride(strides or row_major(tensor.dims))

    def _drop_unread_outputs(self) -> None:
        """Such as the statistics and indices that only a gradient would read."""
        read = {tensor for node in self.graph.nodes for tensor in node.inputs}
        for node in self.graph.nodes:
            for field in node.output_fields:
                tensor = getattr(node, field.name)
                is_needless = field.optional and not field.name.startswith("next_running")  # those come as a set
                if is_needless and tensor and tensor.virtual and tensor not in read:
                    setattr(node, field.name, None)
                    node.refresh()
        used = read.union(*(node.outputs for node in self.graph.nodes))
        self.graph.tensors = [tensor for tensor in self.graph.tensors if tensor in used]


def _needed(values: Iterable[Value]) -> list[Op]:
    """In the order in which they were made. But counters come last, side by side, where they share a launch."""
    found: set[Op] = set()
    waiting = list(values)
    counters = {value.op for value in waiting if isinstance(value, Result) and not value.dtype.is_floating_point}
    while waiting:
        if isinstance(value := waiting.pop(), Result) and value.op not in found:
            found.add(value.op)
            waiting += value.op.operands
    counters -= {value.op for op in found for value in op.operands if isinstance(value, Result)}
    return sorted(found, key=lambda op: (op in counters, op.serial))


def _weights_read_first(ops: list[Op]) -> list[Op]:
    """Lets products with a weight overtake the product before them, which autograd may have made its gradient.

    The weight is then free to be updated in that gradient's kernel.
    """
    ordered: list[Op] = []
    held: list[Op] = []
    for op in ops:
        has_weight = any(isinstance((made_by(each, View) or {}).get("x", each), Input) for each in op.operands)
        overtakes = op.kind is View or (op.kind is Matmul and has_weight)
        if not overtakes or any(isinstance(each, Result) and each.op in held for each in op.operands):
            ordered += held
            held = []
        (held if op.kind is Matmul and not overtakes else ordered).append(op)
    return ordered + held


def _port_dims(ops: list[Op], outputs: Iterable[Output]) -> dict[Input | None, Dims]:
    """State that is updated under other dims, as running statistics are, is declared so: a view is never in place."""
    plainly_read = {value for op in ops if op.kind is not View for value in op.operands}
    plainly_read |= {value for value, _ in outputs}
    return {
        old: source.dims
        for value, old in outputs
        if old and old.rank == 1 and old not in plainly_read and (source := reshaped_from(value))
    }


def _compute_type(op: Op) -> DataType:
    types = {value.dtype for value in op.operands} | {dtype for _, dtype in op.outputs.values()}
    if torch.float64 in types:
        return DataType.DOUBLE
    return DataType.FLOAT if any(dtype.is_floating_point for dtype in types) else DataType.INT64
