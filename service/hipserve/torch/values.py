"""Immutable expressions over graph nodes. Only those that an output needs ever reach a graph."""

import functools
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from hipserve.graph import Concat, Node, Pointwise, Reduction, View, row_major

Dims = tuple[int, ...]
Shape = tuple[Dims, torch.dtype]


def _operator(mode: str, reflected: bool = False) -> Any:
    return lambda self, other: pointwise(mode, other, self) if reflected else pointwise(mode, self, other)


@dataclass(eq=False)
class Value:
    """Its operators broadcast, and compute in float32 at the least."""

    dims: Dims
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.dims)

    @property
    def rank(self) -> int:
        return len(self.dims)

    __add__, __radd__ = _operator("ADD"), _operator("ADD", reflected=True)
    __sub__, __rsub__ = _operator("SUB"), _operator("SUB", reflected=True)
    __mul__, __rmul__ = _operator("MUL"), _operator("MUL", reflected=True)
    __truediv__, __rtruediv__ = _operator("DIV"), _operator("DIV", reflected=True)
    __lt__, __le__ = _operator("CMP_LT"), _operator("CMP_LE")
    __gt__, __ge__ = _operator("CMP_GT"), _operator("CMP_GE")
    __and__, __or__ = _operator("LOGICAL_AND"), _operator("LOGICAL_OR")
    eq, ne = _operator("CMP_EQ"), _operator("CMP_NEQ")


@dataclass(eq=False)
class Input(Value):
    name: str
    strides: Dims | None = None
    shadow: "Input | None" = None  # the same numbers, kept in a narrower type


@dataclass(eq=False)
class Constant(Value):
    data: torch.Tensor

    @functools.cached_property
    def varying(self) -> "Constant":
        """With one element along each axis on which all are equal."""
        data = self.data
        for axis in range(self.rank):
            first = data.narrow(axis, 0, 1)
            if data.stride(axis) == 0 or torch.equal(data, first.expand_as(data)):
                data = first
        return self if data.shape == self.dims else constant(data)


@dataclass(eq=False)
class Op:
    kind: type[Node]
    fields: dict[str, Any]
    outputs: dict[str, Shape]
    serial: int = field(default_factory=itertools.count().__next__)

    @property
    def operands(self) -> list[Value]:
        flat = itertools.chain.from_iterable(v if isinstance(v, tuple) else [v] for v in self.fields.values())
        return [value for value in flat if isinstance(value, Value)]


@dataclass(eq=False, repr=False)
class Result(Value):
    op: Op
    slot: str


Operand = Value | float


def node(kind: type[Node], outputs: dict[str, Shape], **fields: Any) -> list[Value]:
    op = Op(kind, {name: value for name, value in fields.items() if value is not None}, outputs)
    return [Result(tuple(dims), dtype, op, slot) for slot, (dims, dtype) in outputs.items()]


def made_by(value: Value, kind: type[Node], **wanted: Any) -> dict[str, Any] | None:
    """The fields of the node that gives this value, if it is of that kind and has those settings."""
    if isinstance(value, Result) and value.op.kind is kind:
        return value.op.fields if all(value.op.fields[name] == wanted[name] for name in wanted) else None
    return None


def constant(data: torch.Tensor) -> Constant:
    return Constant(tuple(data.shape), data.dtype, data)


def full(dims: Sequence[int], number: float, dtype: torch.dtype) -> Constant:
    return constant(torch.tensor(number, dtype=wide(dtype)).to(dtype).expand(tuple(dims)))


def coordinates(dims: Sequence[int], axis: int) -> Constant:
    """Each element's own position along an axis, with extent 1 along the others."""
    return constant(torch.arange(dims[axis]).view([-1 if each == axis else 1 for each in range(len(dims))]))


def wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype.is_floating_point and dtype.itemsize < 4 else dtype


def view(x: Value, dims: Sequence[int], strides: Sequence[int], offset: int = 0) -> Value:
    """`as_strided` of x in row-major order."""
    dims = tuple(dims)
    strides = tuple(stride if extent > 1 else 0 for extent, stride in zip(dims, strides, strict=True))
    x = reshaped_from(x) or x
    if dims == x.dims and not offset and _in_order(dims, strides):
        return x
    repeats = any(extent > 1 and not stride for extent, stride in zip(dims, strides, strict=True))
    if (source := unwidened(x)) is not x and not repeats:
        return cast(view(source, dims, strides, offset), x.dtype)
    if isinstance(x, Constant):
        if x.varying.size == 1:
            return constant(x.varying.data.reshape(()).expand(dims))
        data = x.data.contiguous()
        return constant(data.as_strided(dims, strides, data.storage_offset() + offset))
    return node(View, {"y": (dims, x.dtype)}, x=x, strides=strides, offset=offset)[0]


def _in_order(dims: Dims, strides: Dims) -> bool:
    return all(n == 1 or stride == wanted for n, stride, wanted in zip(dims, strides, row_major(dims), strict=True))


def reshaped_from(value: Value) -> Value | None:
    fields = made_by(value, View)
    return (
        fields["x"] if fields and fields["x"].size == value.size and _in_order(value.dims, fields["strides"]) else None
    )


def reshape(x: Value, dims: Sequence[int]) -> Value:
    return x if tuple(dims) == x.dims else view(x, dims, row_major(dims))


def unsqueeze(x: Value, axis: int) -> Value:
    return reshape(x, (*x.dims[:axis], 1, *x.dims[axis:]))


def permute(x: Value, order: Sequence[int]) -> Value:
    strides = row_major(x.dims)
    return view(x, [x.dims[axis] for axis in order], [strides[axis] for axis in order])


def narrow(x: Value, axis: int, start: int, extent: int) -> Value:
    strides = row_major(x.dims)
    return view(x, with_extent(x.dims, axis, extent), strides, start * strides[axis])


def with_extent(dims: Dims, axis: int, extent: int) -> Dims:
    return (*dims[:axis], extent, *dims[axis + 1 :])


def expand(x: Value, dims: Sequence[int]) -> Value:
    if x.dims == tuple(dims):
        return x
    own = [stride if extent > 1 else 0 for extent, stride in zip(x.dims, row_major(x.dims), strict=True)]
    return view(x, dims, [0] * (len(dims) - x.rank) + own)


def compact(x: Value) -> Value:
    """Undoes `expand`."""
    if isinstance(x, Constant):
        return x.varying
    if fields := made_by(x, View):
        dims = tuple(extent if stride else 1 for extent, stride in zip(x.dims, fields["strides"], strict=True))
        return x if dims == x.dims else view(fields["x"], dims, fields["strides"], fields["offset"])
    return x


def broadcast(*shapes: Dims) -> Dims:
    return tuple(map(max, itertools.zip_longest(*map(reversed, shapes), fillvalue=1)))[::-1]


def pointwise(mode: str, *operands: Operand, dtype: torch.dtype | None = None, **settings: Any) -> Value:
    """What is repeated along an axis is computed once."""
    tensors = [operand for operand in operands if isinstance(operand, Value)]
    common = functools.reduce(torch.promote_types, (wide(tensor.dtype) for tensor in tensors), torch.bool)
    is_fraction = mode == "DIV" and (dtype is None or dtype.is_floating_point)  # else integers divide exactly
    if not common.is_floating_point and (is_fraction or any(type(operand) is float for operand in operands)):
        common = dtype if dtype is torch.float64 else torch.float32
    elif common is torch.bool and any(type(operand) is int for operand in operands):
        common = torch.int64
    dtype = torch.bool if mode.startswith(("CMP_", "LOGICAL_")) else dtype or common
    number_type = common if common.is_floating_point or common is torch.bool else torch.int64
    inputs = [unwidened(compact(each)) if isinstance(each, Value) else full((), each, number_type) for each in operands]
    dims = broadcast(*(tensor.dims for tensor in tensors))
    if mode in _NEUTRAL and _is_number(inputs[1], _NEUTRAL[mode]):
        return expand(cast(inputs[0], dtype), dims)
    fields = {f"in_{position}": each for position, each in enumerate(inputs)}
    shape = broadcast(*(each.dims for each in inputs)), dtype
    return expand(node(Pointwise, {"out_0": shape}, operation=mode, **fields, **settings)[0], dims)


_NEUTRAL = {"ADD": 0, "SUB": 0, "MUL": 1, "DIV": 1}


def _is_number(value: Value, number: float) -> bool:
    return isinstance(value, Constant) and value.size == 1 and value.data.item() == number


def where(condition: Value, yes: Operand, no: Operand, dtype: torch.dtype | None = None) -> Value:
    return pointwise("BINARY_SELECT", yes, no, condition, dtype=dtype)


def cast(x: Value, dtype: torch.dtype) -> Value:
    if x.dtype is dtype:
        return x
    if unwidened(x).dtype is dtype:
        return unwidened(x)
    if isinstance(x, Constant):
        return constant(x.varying.data.to(dtype).expand(x.dims))
    if isinstance(x, Input) and x.shadow and x.shadow.dtype is dtype:
        return x.shadow
    if (fields := made_by(x, View)) and isinstance(whole := fields["x"], Input) and whole.shadow:
        return view(cast(whole, dtype), x.dims, fields["strides"], fields["offset"])
    return x.ne(0) if dtype is torch.bool else pointwise("IDENTITY", x, dtype=dtype)


def uncast(x: Value) -> Value:
    """What a node saved for its gradient, in the type that it was computed in and not the one PyTorch gives it."""
    fields = made_by(x, Pointwise, operation="IDENTITY")
    return fields["in_0"] if fields else x


def unwidened(x: Value) -> Value:
    """The 16-bit tensor of which x is a float32 copy, or x. Nodes read that one, so that the copy is never stored."""
    source = uncast(x)
    return source if x.dtype is torch.float32 and wide(source.dtype) is x.dtype else x


def replacing(old: Value, new: Value) -> Value:
    """`new`, as an element-wise function of `old`: the service then writes it over `old` in place."""
    return where(full((), True, torch.bool), new, old, old.dtype)


def reduce(mode: str, x: Value, axes: Iterable[int], dtype: torch.dtype | None = None) -> Value:
    """Keeps the rank."""
    reduced = {axis % max(x.rank, 1) for axis in axes}
    dims, dtype = tuple(1 if axis in reduced else n for axis, n in enumerate(x.dims)), dtype or wide(x.dtype)
    if dims == x.dims:
        return pointwise("ABS", x, dtype=dtype) if mode.startswith("NORM") else cast(x, dtype)
    return node(Reduction, {"y": (dims, dtype)}, x=unwidened(x), mode=mode)[0]


def concat(parts: Sequence[Value], axis: int) -> Value:
    first, *others = parts
    dims = with_extent(first.dims, axis, sum(part.dims[axis] for part in parts))
    return node(Concat, {"y": (dims, first.dtype)}, xs=tuple(parts), axis=axis)[0] if others else first


def paste(x: Value, patch: Value, corner: Sequence[int], axis: int = 0) -> Value:
    """x with a box, from `corner` on, replaced."""
    if patch.dims == x.dims:
        return patch
    start, end = corner[axis], corner[axis] + patch.dims[axis]
    before = [narrow(x, axis, 0, start)] if start else []
    after = [narrow(x, axis, end, x.dims[axis] - end)] if end < x.dims[axis] else []
    return concat([*before, paste(narrow(x, axis, start, end - start), patch, corner, axis + 1), *after], axis)
