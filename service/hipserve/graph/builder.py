"""A graph's contents, and the two ways in which it grows: a tensor and a node."""

from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import numpy as np

from hipserve.errors import InvalidGraph
from hipserve.graph.data_type import DataType
from hipserve.graph.node import Field, Node, Output
from hipserve.graph.tensor import UNKNOWN, Tensor, as_name
from hipserve.graph.validation import Structure

Operand = Tensor | float  # a number becomes a baked scalar

_EVERYTHING = frozenset({"uid", "data_type", "dims", "strides"})


class Builder:
    def __init__(
        self,
        name: str = "",
        *,
        io_data_type: Any = DataType.FLOAT,
        intermediate_data_type: Any = None,
        compute_data_type: Any = None,
        preferred_engine_id: int | None = None,
    ) -> None:
        """The three types are defaults: for inputs and outputs, for virtual tensors, and for nodes."""
        self.name = name
        self.io_data_type = io = DataType.of(io_data_type)
        self.intermediate_data_type = io if intermediate_data_type is None else DataType.of(intermediate_data_type)
        if compute_data_type is None:
            compute_data_type = io if io in (DataType.DOUBLE, DataType.INT32, DataType.INT64) else DataType.FLOAT
        self.compute_data_type = DataType.of(compute_data_type)
        self.preferred_engine_id = preferred_engine_id
        self.id: bytes | None = None  # hipDNN's random UUID, which only travels with the graph
        self.tensors: list[Tensor] = []
        self.nodes: list[Node] = []
        self._structure: Structure | None = None

    def tensor(
        self,
        name: str = "",
        dim: Iterable[int] | None = None,
        stride: Iterable[int] | None = None,
        data_type: Any = None,
        *,
        uid: int | None = None,
        is_virtual: bool = False,
        is_pass_by_value: bool = False,
        ragged_offset: Tensor | None = None,
        ragged_offset_multiplier: int = 1,
        alignment: int = 16,
    ) -> Tensor:
        """An input: row-major and of the graph's I/O type by default. One passed by value holds one element."""
        tensor = Tensor(
            uid=len(self.tensors) + 1,
            name=as_name(name),
            dims=UNKNOWN,
            virtual=is_virtual,
            is_runtime_pass_by_value=is_pass_by_value,
            ragged_offset=ragged_offset,
            ragged_offset_multiplier=ragged_offset_multiplier,
            alignment=alignment,
            inferred=_EVERYTHING,
            on_change=self.changed,
        )
        self.tensors.append(tensor)
        self.changed()
        self.default_type(tensor)
        if dim is not None or is_pass_by_value:
            tensor.set_dim((1,) if dim is None else dim)
        if stride is not None:
            tensor.set_stride(stride)
        if data_type is not None:
            tensor.set_data_type(data_type)
        return tensor if uid is None else tensor.set_uid(uid)

    def scalar(self, value: float, data_type: Any = None, name: str = "") -> Tensor:
        """A baked scalar: by default BOOLEAN, INT64 or FLOAT as `value` is, and DOUBLE if the graph computes so."""
        if isinstance(value, np.generic):
            value = value.item()
        if data_type is None:
            real = DataType.DOUBLE if self.compute_data_type is DataType.DOUBLE else DataType.FLOAT
            data_type = {bool: DataType.BOOLEAN, int: DataType.INT64}.get(type(value), real)
        return self.tensor(name, (1,), data_type=data_type).set_value(value)

    def virtual(self, dim: Iterable[int] | None = None, data_type: Any = None) -> Tensor:
        """A tensor for a node to write, with whatever is not given left to that node."""
        return self.tensor(dim=dim, data_type=data_type, is_virtual=True)

    def add_node[N: Node](self, kind: type[N], *, name: str = "", compute_data_type: Any = None, **fields: Any) -> N:
        """Add a node by the fields of its declaration.

        Outputs that it always has are made here; pass True for an optional one. A number given for an input becomes a
        baked scalar, and None leaves a field at its default.
        """
        for field in kind.declared:
            if field.name in fields or (field.type is Output and not field.optional):
                fields[field.name] = self._argument(field, fields.get(field.name))
        compute = self.compute_data_type if compute_data_type is None else DataType.of(compute_data_type)
        given = {key: value for key, value in fields.items() if value is not None}
        node = kind(name=name, compute_data_type=compute, **given)
        self.nodes.append(node)
        self.changed()
        # Shapes are known early where they can be. Errors wait for validation, as a setter may yet mend them.
        known = [*node.inputs, *(tensor for tensor in node.outputs if "dims" not in tensor.inferred)]
        if all(extent > 0 for tensor in known for extent in tensor.dims):
            with suppress(InvalidGraph):
                node.infer()
        return node

    def default_type(self, tensor: Tensor) -> None:
        if "data_type" in tensor.inferred or not tensor.data_type:
            tensor.data_type = self.intermediate_data_type if tensor.virtual else self.io_data_type

    def _argument(self, field: Field, value: Any) -> Any:
        if field.is_tensor and not field.many and not isinstance(value, Tensor):
            if field.type is Output:
                return self.virtual() if value or not field.optional else None
            if isinstance(value, int | float | np.generic):
                return self.scalar(value)  # type: ignore[arg-type]
            if value is not None:
                raise TypeError(f"{field.name} takes a Tensor or a number, not {type(value).__name__}")
        return None if value is None else field.coerce(value)

    def changed(self) -> None:
        """Have the next use validate again."""
        self._structure = None
