"""Values that a kernel computes, as a graph of expressions. Equal expressions are one object."""

from __future__ import annotations

import string
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any
from weakref import WeakValueDictionary

from hipserve.engines.contract import Check, Slot
from hipserve.engines.index import Index, Lookup, Var

# A kind is the name of a Triton type.
BOOL, INT32, INT64, FLOAT32, FLOAT64 = "int1", "int32", "int64", "float32", "float64"
HALVES = ("float16", "bfloat16")
# Three ops take (how, value, var): "reduce" over a variable, "accumulate" over a loop and "collapse" over lanes.
# "mend" takes a tile of a "dot" besides. Its value is that tile, or what it accumulates if the tile has a NaN.
PRODUCTS = ("dot", "mend")
# These keep a value from one step of a loop to the next. Their third argument is the loop's variable.
LOOPS = ("accumulate", *PRODUCTS)


@dataclass(frozen=True)
class Buffer:
    slot: Slot | Check
    kind: str

    def holds(self, address: Index) -> bool:
        """Whether the address is in bounds whatever its variables and the memory hold."""
        count = self.slot.nbytes // width(self.kind) if isinstance(self.slot, Slot) else 1
        return address.low >= 0 and address.high < count and not any(address.lookups())


def width(kind: str) -> int:
    """In bytes."""
    return max(1, int(kind.lstrip(string.ascii_lowercase)) // 8)


class Expr:
    __slots__ = ("__weakref__", "args", "children", "kind", "op", "passes", "vars", "weight")

    def __init__(self, op: str, kind: str, args: tuple[Any, ...]) -> None:
        self.op, self.kind, self.args = op, kind, args
        self.children: list[Expr] = []
        self.vars: frozenset[Var] = frozenset()
        for arg in args:
            if isinstance(arg, Var):  # it binds the arguments before it
                self.vars -= arg.vars
            elif isinstance(arg, Expr | Index):
                self.vars |= arg.vars
                self.children += [arg] if isinstance(arg, Expr) else [lookup.value for lookup in arg.lookups()]
        passes = weight = 0
        for child in self.children:
            passes, weight = max(passes, child.passes), max(weight, child.weight)
        self.passes: int = passes + (op in LOOPS)
        self.weight: int = weight + 1  # the longest chain

    @property
    def is_float(self) -> bool:
        return "float" in self.kind

    def to(self, kind: str) -> Expr:
        if kind == self.kind:
            return self
        source = self.args[0]
        if self.op == "soften" or (self.op == "cast" and _is_widening(source.kind, self.kind)):
            return source.to(kind)
        if self.op == "const" and kind in (FLOAT32, FLOAT64) and self.kind != FLOAT32:
            return const(source, kind)
        return make("cast", kind, self)

    def bits_as(self, kind: str) -> Expr:
        return make("bitcast", kind, self)

    def _with(self, op: str, other: Value, kind: str | None = None) -> Expr:
        return make(op, kind or self.kind, self, like(other, self))

    def __add__(self, other: Value) -> Expr:
        return self._with("add", other)

    def __sub__(self, other: Value) -> Expr:
        return self._with("sub", other)

    def __rsub__(self, other: float) -> Expr:
        return like(other, self) - self

    def __mul__(self, other: Value) -> Expr:
        return self if isinstance(other, int | float) and other == 1 else self._with("mul", other)

    __radd__, __rmul__ = __add__, __mul__

    def __truediv__(self, other: Value) -> Expr:
        """Within two units in the last place; `divide` rounds correctly."""
        return self._with("div", other)

    def __rtruediv__(self, other: float) -> Expr:
        return like(other, self) / self

    def __floordiv__(self, other: Value) -> Expr:
        """Of integers. It rounds toward zero."""
        return self._with("quotient", other)

    def __mod__(self, other: Value) -> Expr:
        return self._with("remainder", other)

    def __neg__(self) -> Expr:
        return self * -1

    def __abs__(self) -> Expr:
        return call("abs", self)

    def __and__(self, other: Value) -> Expr:
        if FALSE in (self, other):
            return FALSE
        if self is TRUE or self is other:
            return like(other, self)
        return self if other is TRUE else self._with("and", other)

    def __or__(self, other: Value) -> Expr:
        if self is FALSE or other is TRUE:
            return like(other, self)
        return self if other is FALSE else self._with("or", other)

    def __invert__(self) -> Expr:
        return const(not self.args[0], BOOL) if self.op == "const" else self.eq(FALSE)

    def __lshift__(self, other: Value) -> Expr:
        return self._with("shl", other)

    def __rshift__(self, other: Value) -> Expr:
        return self._with("shr", other)

    def __lt__(self, other: Value) -> Expr:
        return self._with("lt", other, BOOL)

    def __le__(self, other: Value) -> Expr:
        return self._with("le", other, BOOL)

    def __gt__(self, other: Value) -> Expr:
        return like(other, self) < self

    def __ge__(self, other: Value) -> Expr:
        return like(other, self) <= self

    def eq(self, other: Value) -> Expr:
        return self._with("eq", other, BOOL)

    def ne(self, other: Value) -> Expr:
        return self._with("ne", other, BOOL)


Value = Expr | int | float
_interned: WeakValueDictionary[tuple[Any, ...], Expr] = WeakValueDictionary()


def make(op: str, kind: str, *args: Any) -> Expr:
    key = (op, kind, repr(args) if op == "const" else args)
    return _interned.get(key) or _interned.setdefault(key, Expr(op, kind, args))


def const(value: float, kind: str) -> Expr:
    return make("const", kind, float(value) if "float" in kind else int(value))


TRUE, FALSE = const(1, BOOL), const(0, BOOL)


def like(value: Value, model: Expr) -> Expr:
    return value.to(model.kind) if isinstance(value, Expr) else const(value, model.kind)


def _is_widening(narrow: str, wide: str) -> bool:
    exact = {FLOAT32: HALVES, FLOAT64: (*HALVES, FLOAT32), INT64: (BOOL, "int8", "uint8", INT32)}
    return narrow in exact.get(wide, ())


def call(function: str, first: Expr, *rest: Value) -> Expr:
    return make(function, first.kind, first, *(like(value, first) for value in rest))


def maximum(a: Expr, b: Value) -> Expr:
    """NaN wins."""
    return call("maximum", a, b)


def minimum(a: Expr, b: Value) -> Expr:
    return call("minimum", a, b)


def divide(a: Expr, b: Value) -> Expr:
    return call("div_rn", a, b) if a.kind == FLOAT32 else a / b


def where(condition: Expr, a: Value, b: Value) -> Expr:
    model = a if isinstance(a, Expr) else b
    assert isinstance(model, Expr)
    a, b = like(a, model), like(b, model)
    if condition.op == "const" or a is b:
        return b if condition is FALSE else a
    return make("where", model.kind, condition, a, b)


def number(index: Index, kind: str = INT64) -> Expr:
    return make("index", kind, index) if index.terms else const(index.constant, kind)


def lookup(value: Expr, size: int) -> Index:
    if value.op == "const" or size == 1:
        return Index({}, value.args[0] if size > 1 else 0)
    return Index({Lookup(value, size): 1})


def below(index: Index, bound: int) -> Expr:
    if index.high < bound or index.low >= bound:
        return const(index.high < bound, BOOL)
    return make("below", BOOL, index - index.constant, bound - index.constant)


def at_least(index: Index, bound: int) -> Expr:
    if index.low >= bound or index.high < bound:
        return const(index.low >= bound, BOOL)
    return make("at_least", BOOL, index - index.constant, bound - index.constant)


def inside(coordinates: Iterable[Index], dims: Iterable[int]) -> Expr:
    pairs = zip(coordinates, dims, strict=True)
    return every(at_least(index, 0) & below(index, extent) for index, extent in pairs)


def every(conditions: Iterable[Expr]) -> Expr:
    result = TRUE
    for condition in conditions:
        result &= condition
    return result


def load(buffer: Buffer, address: Index, mask: Expr = TRUE) -> Expr:
    """Zero where the mask is false."""
    return const(0, buffer.kind) if mask is FALSE else make("load", buffer.kind, buffer, address, mask)


def masked(value: Expr, mask: Expr) -> Expr:
    """The value where the mask holds. Elsewhere it is zero, and reads nothing out of bounds."""
    if mask is TRUE:
        return value
    inner = value
    while inner.op in ("cast", "bitcast"):
        inner = inner.args[0]

    def guard(old: Expr, buffer: Buffer, address: Index, own: Expr) -> Expr:
        is_harmless = old is not inner and not mask.vars <= address.vars and buffer.holds(address)
        return load(buffer, address, own if is_harmless else own & mask)

    (guarded,) = rewrite([value], {}, guard)
    return guarded if inner.op == "load" else where(mask, guarded, 0)


def walk(roots: Iterable[Expr], enter: Callable[[Expr], bool] = bool) -> list[Expr]:
    """Every expression under the roots that passes `enter`, operands first."""
    seen: dict[Expr, None] = {}
    stack = [iter(list(roots))]
    path: list[Expr] = []
    while stack:
        for expr in stack[-1]:
            if expr not in seen and enter(expr):
                path.append(expr)
                stack.append(iter(expr.children))
                break
        else:
            if stack.pop() and path:
                seen[path.pop()] = None
    return list(seen)


def loads(roots: Iterable[Expr]) -> list[Expr]:
    return [expr for expr in walk(roots) if expr.op == "load"]


LoadRule = Callable[[Expr, Buffer, Index, Expr], Expr]
_SIMPLIFIERS: dict[str, Callable[..., Expr]] = {
    "and": Expr.__and__,
    "or": Expr.__or__,
    "where": where,
    "below": below,
    "at_least": at_least,
}


def rewrite(
    roots: Sequence[Expr],
    bindings: dict[Var, Index],
    on_load: LoadRule | None = None,
    on_reduce: Callable[[Expr, Expr], Expr] | None = None,
) -> list[Expr]:
    """Substitute variables. The rules get the old expression and its new arguments, and give its replacement."""
    new: dict[Expr, Expr] = {}

    def replace(arg: Any) -> Any:
        if isinstance(arg, Index) and (not arg.vars.isdisjoint(bindings) or any(arg.lookups())):
            return arg.substitute(bindings, lambda old: lookup(new.get(old.value, old.value), old.size))
        return new.get(arg, arg) if isinstance(arg, Expr) else arg

    for expr in walk(roots, lambda expr: bool(on_load) or not (expr.vars.isdisjoint(bindings) or expr.op in PRODUCTS)):
        args = [replace(arg) for arg in expr.args]
        if expr.op == "load":
            new[expr] = on_load(expr, *args) if on_load else load(*args)
        elif expr.op == "reduce" and on_reduce:
            new[expr] = on_reduce(expr, args[1])
        elif expr.op == "index":
            new[expr] = number(args[0], expr.kind)
        elif expr.op == "cast":
            new[expr] = args[0].to(expr.kind)
        elif expr.op in _SIMPLIFIERS:
            new[expr] = _SIMPLIFIERS[expr.op](*args)
        else:
            new[expr] = make(expr.op, expr.kind, *args)
    return [new.get(root, root) for root in roots]
