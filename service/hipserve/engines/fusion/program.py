"""What a lowering writes its formulas with. Each store and reduction becomes a statement."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace

from hipserve.engines.contract import Check, Operand, Slot
from hipserve.engines.fusion import formats, packing
from hipserve.engines.fusion.expr import (
    FALSE,
    INT32,
    TRUE,
    Buffer,
    Expr,
    call,
    const,
    inside,
    load,
    masked,
    maximum,
    minimum,
    rewrite,
    where,
    width,
)
from hipserve.engines.fusion.statement import Handwritten, Statement, Store
from hipserve.engines.fusion.style import Style
from hipserve.engines.index import ZERO, Index, Var, axes, combine, flatten, variables, volume
from hipserve.engines.layout import dense
from hipserve.graph import DataType, Tensor
from hipserve.target import Target

COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sum": operator.add,
    "product": operator.mul,
    "maximum": maximum,
    "minimum": minimum,
}
MOST_UNROLLED_TAPS = 49
Coordinates = Sequence[Index]


def identity(how: str, kind: str) -> Expr:
    """What a reduction starts from."""
    if how in ("maximum", "minimum"):
        extreme = math.inf if "float" in kind else 2 ** (width(kind) * 8 - 1) - 1
        return const(-extreme - 1 if how == "maximum" else extreme, kind)
    return const(how == "product", kind)


def written_out(how: str, value: Expr, var: Var) -> Expr:
    """A reduction as a chain of its terms."""
    neutral, terms = identity(how, value.kind), (rewrite([value], {var: ZERO + each})[0] for each in range(var.size))
    return functools.reduce(COMBINE[how], [term for term in terms if term is not neutral] or [neutral])


def address(operand: Operand, at: Coordinates) -> Index:
    """Dims align from the right, and an extent of one is broadcast."""
    along = zip(reversed(at), reversed(operand.dims), reversed(operand.strides), strict=False)
    return combine(((index, stride) for index, extent, stride in along if extent > 1), operand.offset)


def fitted(at: Coordinates, dims: Sequence[int]) -> list[Index]:
    """Coordinates for a tensor that has these axes, with or without extents of one around them."""
    moving = iter(index for index in at if index.terms)
    return [next(moving) if extent > 1 else ZERO for extent in dims]


class Program:
    def __init__(
        self, target: Target, style: Style, places: Mapping[Tensor, Operand] = {}, shared: Container[Slot] = ()
    ) -> None:
        """`shared` are the slots whose values reach several users."""
        self.target, self.style, self._places, self._shared = target, style, places, shared
        self.statements: list[Statement | Handwritten] = []
        self._unpacked: dict[Operand, Operand] = {}

    def operand(self, source: Tensor | Operand) -> Operand:
        return source if isinstance(source, Operand) else self._places[source]

    def read(self, source: Tensor | Operand, at: Coordinates, mask: Expr = TRUE) -> Expr:
        """In the tensor's own type or the nearest that Triton has. Zero where the mask is false."""
        if isinstance(source, Tensor) and source.value is not None:
            return masked(_baked(source), mask)
        operand = self.operand(source)
        if operand.data_type.bits < 8:
            code = packing.unpack(operand, address(operand, at))
        else:
            code = load(buffer_of(operand), address(operand, at))
        return masked(formats.decode(code, operand.data_type, self.target), mask)

    def read_along(self, tensor: Tensor, at: Coordinates = ()) -> Expr:
        return self.read(tensor, fitted(at, tensor.dims))

    def write(self, to: Tensor | Operand, at: Coordinates, value: Expr, mask: Expr = TRUE) -> Statement:
        operand = self.operand(to)
        if operand.slot in self._shared:
            value = _rounded_product(value)
        code = formats.encode(value, operand.data_type, self.target, isinstance(to, Tensor) and to.virtual)
        if operand.data_type.bits < 8:
            operand = self._staged(operand)
        statement = Statement(Store(buffer_of(operand), address(operand, at), code, mask), variables(at))
        self.statements.append(statement)
        return statement

    def move(
        self, to: Tensor | Operand, at: Coordinates, source: Tensor, own: Coordinates, mask: Expr = TRUE
    ) -> Statement:
        """Writes what it reads. Within one type that is no conversion, which would clamp an infinite FP8."""
        if source.value is not None or not to.data_type is source.data_type is DataType.FP8_E5M2:
            return self.write(to, at, self.read(source, own, mask))
        written, read = (replace(self.operand(each), data_type=DataType.UINT8) for each in (to, source))
        return self.write(written, at, self.read(read, own, mask))

    def write_along(self, tensor: Tensor | None, at: Coordinates, value: Expr) -> None:
        if tensor:
            self.write(tensor, fitted(at, tensor.dims), value)

    def _staged(self, packed: Operand) -> Operand:
        """Neighbours share bytes, so codes go to a byte each first. `finish` packs them."""
        if packed not in self._unpacked:
            self._unpacked[packed] = self.temporary(DataType.UINT8, packed.dims, packed.strides)
        return self._unpacked[packed]

    def finish(self) -> None:
        """Ends a node."""
        while self._unpacked:
            packed, codes = self._unpacked.popitem()
            self.statements.append(packing.pack(packed, functools.partial(self.read, codes)))

    def temporary(self, data_type: DataType, dims: Sequence[int], like: Sequence[int]) -> Operand:
        slot = Slot(math.prod(dims) * data_type.bits // 8)
        return Operand(slot, data_type, tuple(dims), dense(dims, like))

    def keep(self, value: Expr, at: Coordinates, is_pinned: bool = False) -> Expr:
        """Compute the value once for each point of `at`, however often it is used."""
        return self.assign(
            Statement(Store(self.buffer(value.kind, at), position(at), value), variables(at), is_pinned=is_pinned)
        )

    def reduce(self, how: str, value: Expr, at: Coordinates, over: Coordinates) -> Expr:
        """For each point of `at` that is not in `over`."""
        kept = [index for index in at if index not in over]
        if not variables(over):
            return value - value if how == "spread" else value
        store = Store(self.buffer(value.kind, kept), position(kept), value)
        return self.assign(Statement(store, variables(kept), variables(over), how))

    def fold(self, how: str, value: Expr, at: Coordinates, window: Coordinates) -> Expr:
        """A reduction over a window. A small one is written out an axis at a time, so that neighbours share terms."""
        if volume(variables(window)) > MOST_UNROLLED_TAPS:
            return self.reduce(how, value, at, window)
        for var in reversed(variables(window)):
            value = written_out(how, value, var)
        return value

    def check(self, broken: Expr, at: Coordinates, message: str) -> None:
        if broken is not FALSE:
            self.statements.append(
                Statement(Store(Buffer(Check(message), INT32), ZERO, const(1, INT32), broken), variables(at))
            )

    def checked(self, value: Expr, bound: int, at: Coordinates, message: str) -> Expr:
        """The value if it is from 0 to bound - 1. Otherwise the request fails, and 0 stands in until it does."""
        valid = (value >= 0) & (value < bound)
        self.check(~valid, at, message)
        return where(valid, value, 0)

    def buffer(self, kind: str, at: Coordinates) -> Buffer:
        slot = Slot(volume(variables(at)) * width(kind))
        return Buffer(slot, kind)

    def assign(self, statement: Statement) -> Expr:
        self.statements.append(statement)
        return load(statement.target, statement.store.address)

    def copy(self, source: Tensor, like: Sequence[int], dims: Sequence[int] = (), start: Sequence[int] = ()) -> Operand:
        """The tensor in another layout, and with zeros around it if it lies at `start` in larger `dims`."""
        copy = self.temporary(source.data_type, dims or source.dims, like)
        at = axes(copy.dims)
        own = [index - offset for index, offset in zip(at, start or [0] * len(at), strict=True)]
        self.move(copy, at, source, own, inside(own, source.dims)).is_pinned = True
        return copy


def buffer_of(operand: Operand) -> Buffer:
    return Buffer(operand.slot, formats.stored_kind(operand.data_type))


def _rounded_product(value: Expr) -> Expr:
    """Compilers fuse a product into a later sum unrounded, so two users of one tensor could see two values.

    Then x * s - max(x * s) is not zero at the maximum, and overflows a softmax where x is large.
    """
    if value.op != "mul" or not value.is_float:
        return value
    return where(value.eq(0), value, call("fma", *value.args, 0))


def _baked(tensor: Tensor) -> Expr:
    assert tensor.value is not None
    if tensor.data_type == DataType.BOOLEAN:
        return TRUE if tensor.value else FALSE
    return const(
        tensor.value, "float64" if tensor.data_type.is_float else "int64" if tensor.value < 2**63 else "uint64"
    )


def position(at: Coordinates) -> Index:
    over = variables(at)
    return flatten([var.index for var in over], [var.size for var in over])
