"""What every op shares: its declaration as a dataclass, and the vocabulary of its shape rule and checks."""

import dataclasses
from collections.abc import Iterator, Sequence
from enum import IntEnum
from functools import cached_property
from types import NoneType, UnionType
from typing import Annotated, Any, ClassVar, NamedTuple, Union, dataclass_transform, get_args, get_origin

from hipserve.errors import InvalidGraph
from hipserve.graph.data_type import DataType
from hipserve.graph.schema import TABLES
from hipserve.graph.spelling import choices, member, quote
from hipserve.graph.tensor import UNKNOWN, Dims, Tensor, as_dims, packed

Output = Annotated[Tensor, "written by the node"]

INT32_MAX = 2**31 - 1


class Field(NamedTuple):
    """One field of a declaration."""

    name: str
    wire: str  # its name in the wire table
    type: Any  # Tensor, Output, an enum or a Python scalar type
    is_tensor: bool
    many: bool
    optional: bool

    def coerce(self, value: Any) -> Any:
        """A Python argument as the wire would give it back."""
        if self.many:
            return as_dims(value) if self.type is int else tuple(value)
        if self.type is float:
            return DataType.FLOAT.convert(value)
        if self.type is int:
            return as_dims([value])[0]
        if self.type is bool:
            return bool(value)
        if self.type is DataType:
            return DataType.of(value)
        return member(self.type, value) if not self.is_tensor and issubclass(self.type, IntEnum) else value


def _describe(field: dataclasses.Field[Any]) -> Field:
    kind: Any = field.type
    optional = get_origin(kind) in (Union, UnionType)
    if optional:
        (kind,) = (option for option in get_args(kind) if option is not NoneType)
    many = get_origin(kind) is tuple
    if many:
        kind = get_args(kind)[0]
    is_tensor = kind is Tensor or kind is Output
    wire = field.metadata.get("wire", f"{field.name}_tensor_uid" if is_tensor else field.name)
    return Field(field.name, wire, kind, is_tensor, many, optional)


@dataclass_transform(eq_default=False, kw_only_default=True, field_specifiers=(dataclasses.field,))
class _Declared:
    """Makes every subclass a dataclass, and indexes those that name a wire table or a custom op id."""

    declared: ClassVar[tuple[Field, ...]]
    input_fields: ClassVar[tuple[Field, ...]]
    output_fields: ClassVar[tuple[Field, ...]]
    wire_name: ClassVar[str]
    by_wire_name: ClassVar[dict[str, Any]] = {}

    def __init_subclass__(cls, wire: str = "") -> None:
        fields = dataclasses.fields(dataclasses.dataclass(eq=False, repr=False, kw_only=True)(cls))  # type: ignore[arg-type]
        cls.declared = tuple(_describe(field) for field in fields if field.name not in ("name", "compute_data_type"))
        if wire in TABLES:
            by_wire = {field.wire: field for field in cls.declared}
            cls.declared = tuple(by_wire.pop(name) for name, _, _ in TABLES[wire])
            assert not by_wire, f"{wire} has no slot for {list(by_wire)}"
        cls.input_fields = tuple(field for field in cls.declared if field.type is Tensor)
        cls.output_fields = tuple(field for field in cls.declared if field.type is Output)
        if wire:
            cls.wire_name = wire
            cls.by_wire_name[wire] = cls


class Node(_Declared):
    """An op is a subclass: the fields of its wire table, `infer` and `check`. Both raise InvalidGraph."""

    name: str = ""
    compute_data_type: DataType = DataType.UNSET

    op: ClassVar[str]
    may_be_ragged: ClassVar[tuple[str, ...]] = ()

    def infer(self) -> None:
        """The shape rule: test the inputs' dims, and say what the node `produces`."""

    def check(self) -> None:
        """Everything else. It runs after `infer`, once every tensor is complete."""

    @cached_property
    def inputs(self) -> tuple[Tensor, ...]:
        read = [tensor for _, tensor in self.tensors(self.input_fields)]
        offsets = [tensor.ragged_offset for tensor in (*read, *self.outputs) if tensor.ragged_offset]
        return (*read, *dict.fromkeys(offsets))

    @cached_property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(tensor for _, tensor in self.tensors(self.output_fields))

    @property
    def statistics_type(self) -> DataType:
        return DataType.DOUBLE if self.compute_data_type is DataType.DOUBLE else DataType.FLOAT

    def tensors(self, fields: Sequence[Field]) -> Iterator[tuple[str, Tensor]]:
        """The tensors present in `fields`, each with its field's name."""
        for field in fields:
            value = getattr(self, field.name)
            if field.many:
                yield from ((field.name, tensor) for tensor in value)
            elif value is not None:
                yield field.name, value

    def refresh(self) -> None:
        """Forget what was derived from fields and tensors that may have changed."""
        vars(self).pop("inputs", None)
        vars(self).pop("outputs", None)

    def __repr__(self) -> str:
        return f"{self.op} node {quote(self.name)}" if self.name else f"{self.op} node"

    def suggests(
        self, output: Tensor | None, dims: Dims | None, like: Tensor | None = None, data_type: DataType | None = None
    ) -> None:
        """Fill in what nobody has set on an output: its dims, the axis order of `like`, and a type."""
        if output is None or not output.inferred:
            return
        if "dims" in output.inferred:
            output.dims = UNKNOWN if dims is None else dims
            if dims is None:
                raise InvalidGraph(f"{self.role(output)} has no dims, and they cannot be inferred; call set_dim")
        if "strides" in output.inferred:
            rank = len(output.dims)
            output.strides = packed(output.dims, like.axis_order if like and len(like.dims) == rank else range(rank))
        if data_type and "data_type" in output.inferred:
            output.data_type = data_type

    def produces(
        self,
        output: Tensor | None,
        dims: Dims,
        *alternatives: Dims,
        like: Tensor | None = None,
        data_type: DataType | None = None,
    ) -> None:
        self.suggests(output, dims, like, data_type)
        self.has_dims(output, dims, *alternatives)

    def role(self, tensor: Tensor) -> str:
        fields = self.tensors(self.input_fields + self.output_fields)
        return f"{next(name for name, found in fields if found is tensor)}, {tensor},"

    def wrong_dims(self, tensor: Tensor, wanted: str) -> InvalidGraph:
        return InvalidGraph(f"{self.role(tensor)} has dims {list(tensor.dims)}; {wanted}")

    def has_dims(self, tensor: Tensor | None, *allowed: Dims) -> None:
        if tensor and tensor.dims not in allowed:
            raise self.wrong_dims(tensor, "it needs " + " or ".join(str(list(dims)) for dims in allowed))

    def has_rank(self, tensor: Tensor, least: int, most: int | None = None) -> None:
        if len(tensor.dims) < least or (most is not None and len(tensor.dims) > most):
            ranks = f"{least} or more" if most is None else least if least == most else f"{least} to {most}"
            raise self.wrong_dims(tensor, f"it needs rank {ranks}")

    def broadcasts(self, tensor: Tensor | None, dims: Dims) -> None:
        if tensor is None or tensor.dims == dims:
            return
        aligned = zip(reversed(tensor.dims), reversed(dims), strict=False)
        if len(tensor.dims) > len(dims) or any(extent not in (1, wanted) for extent, wanted in aligned):
            raise self.wrong_dims(tensor, f"it must broadcast to {list(dims)}: from the right, each extent equal or 1")

    def are_scalars(self, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor and tensor.size != 1:
                raise self.wrong_dims(tensor, "it must hold one element")

    def wrong_type(self, tensor: Tensor, wanted: str) -> InvalidGraph:
        return InvalidGraph(f"{self.role(tensor)} has type {tensor.data_type.name}; it needs {wanted}")

    def has_type(self, tensor: Tensor | None, *allowed: DataType) -> None:
        if tensor and tensor.data_type not in allowed:
            raise self.wrong_type(tensor, " or ".join(data_type.name for data_type in allowed))

    def are_floats(self, *tensors: Tensor | None) -> None:
        for tensor in tensors:
            if tensor and not tensor.data_type.is_float:
                raise self.wrong_type(tensor, "a floating-point type")

    def is_index(self, tensor: Tensor) -> None:
        if not tensor.data_type.is_integral or tensor.data_type.bits < 8:
            raise self.wrong_type(tensor, "an integer type of 8 bits or more")

    def is_set(self, name: str) -> None:
        mode = getattr(self, name)
        if not mode:
            raise InvalidGraph(f"{name} is {mode.name}; use one of {choices(type(mode))}")

    def in_range(self, name: str, least: int, most: int = INT32_MAX) -> None:
        value = getattr(self, name)
        if value is not None and not least <= value <= most:
            raise InvalidGraph(f"{name} is {value}; it must be from {least} to {most}")

    def has_entries(self, name: str, count: int, least: int, most: int = INT32_MAX) -> None:
        values = getattr(self, name)
        if len(values) != count:
            raise InvalidGraph(f"{name} has {len(values)} entries; it needs {count}")
        if not all(least <= value <= most for value in values):
            raise InvalidGraph(f"{name} is {list(values)}; each entry must be from {least} to {most}")

    def needs(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is None:
                raise InvalidGraph(f"{reason} needs {name}, which is not set")

    def excludes(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                raise InvalidGraph(f"{name} is set, but has no meaning with {reason}; leave it unset")

    def together(self, *names: str) -> None:
        for name in names:
            if getattr(self, name) is not None:
                self.needs(name, *names)
