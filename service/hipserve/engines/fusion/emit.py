"""Writes a tiled kernel as the body of a Triton function. Each value goes in the outermost loop that can hold it."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from hipserve.engines.fusion.expr import FLOAT64, LOOPS, PRODUCTS, TRUE, Buffer, Expr, walk
from hipserve.engines.fusion.program import identity
from hipserve.engines.fusion.statement import Store
from hipserve.engines.fusion.tiling import Tiled
from hipserve.engines.index import Atom, Digit, Index, Lookup, Var, unflatten

_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "quotient": "//", "remainder": "%"}
_OPERATORS |= {"and": "&", "or": "|", "shl": "<<", "shr": ">>"}
_OPERATORS |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!=", "below": "<", "at_least": ">="}
_FORMS = {op: f"{{}} {symbol} {{}}" for op, symbol in _OPERATORS.items()} | {
    "cast": "{}.to(tl.{kind})",
    "soften": "{}.to(tl.{kind})",
    "bitcast": "{}.to(tl.{kind}, bitcast=True)",
    "index": "{}.to(tl.{kind})",
    "maximum": "parts.maximum({}, {})",
    "minimum": "parts.minimum({}, {})",
    "philox": "parts.philox({}, {}, {})",
}
_CLOSE = 8  # elements
_ROWS_SHARING_L2 = 8  # row tiles of a product that run together, so that they read the same columns


class _Name(NamedTuple):
    text: str
    level: int = 0  # of the loop that defines it


@dataclass
class _Scope:
    lines: list[str] = field(default_factory=list)
    names: dict[Hashable, _Name] = field(default_factory=dict)


class Emitter:
    """The body uses `program`, its position in the grid, and the pointers p0, p1, ... to `buffers`."""

    def __init__(self, tiled: Tiled, needs_barrier: bool, backward: bool) -> None:
        grid = self._grid = tiled.grid
        self._needs_barrier, self._backward = needs_barrier, backward
        self.buffers: dict[Buffer, _Name] = {}
        self._scopes, self._count = [_Scope()], 0
        found = walk(root for store in tiled.stores for root in store.roots)
        reach = max((_reach(arg) for expr in found for arg in expr.args if isinstance(arg, Index)), default=0)
        self._kind = "tl.int64" if reach >= 2**31 else "tl.int32"
        self._is_flat = min(grid.rows.lane.size, grid.columns.lane.size) == 1
        self._axis = {
            grid.rows.lane: 0,
            tiled.second_depth: 0,
            grid.columns.lane: 1,
            grid.depth.lane: 1,
            tiled.piece: 1,
        }
        self._program = Var(grid.programs)
        together = math.gcd(grid.rows.chunk.size, _ROWS_SHARING_L2) if grid.columns.chunk.size > 8 else 1
        sizes = grid.outer.chunk.size, grid.depth.chunk.size, grid.rows.chunk.size // together, grid.columns.chunk.size
        if (
            grid.depth.size == 1 and grid.columns.step.size > 1
        ):  # parts of a reduction: neighbours take neighbouring rows
            together, sizes = grid.rows.chunk.size, (*sizes[:2], 1, sizes[3])
        if grid.is_interleaved:
            depth, band, columns, within, outer = unflatten(self._program.index, (*sizes[1:], together, sizes[0]))
        else:
            outer, depth, band, columns, within = unflatten(self._program.index, (*sizes, together))
        self._chunks = {
            grid.outer.chunk: outer,
            grid.depth.chunk: depth,
            grid.rows.chunk: band * together + within,
            grid.columns.chunk: columns,
        }
        for load in tiled.early:
            self._value(load)
        for stores in tiled.rounds:
            self._loops([grid.rows.step, grid.columns.step, grid.depth.step, tiled.retry], stores)

    @property
    def body(self) -> str:
        return "".join(f"    {line}\n" for line in self._scopes[0].lines)

    def _loops(self, steps: Sequence[Var], stores: Sequence[Store], terms: Sequence[Expr] = ()) -> None:
        """One loop over the first of `steps` for each pass that the values need. Stores come in the last.

        `terms` are what the enclosing loop adds up after the stores.
        """
        if not steps:
            return self._store(stores, terms)
        step = steps[0]
        found = walk((root for store in stores for root in store.roots), lambda expr: not self._known(expr))
        carried = [expr for expr in found if expr.op in LOOPS and expr.args[2] is step]
        inside = [store for store in stores if step in store.vars]
        passes = {expr.passes for expr in carried}
        last = max([*passes, *(root.passes + 1 for store in inside for root in store.roots)], default=0)
        for number in sorted(passes | ({last} if inside else set())):
            self._loop(steps, [expr for expr in carried if expr.passes == number], inside if number == last else [])
        self._loops(steps[1:], [store for store in stores if step not in store.vars], terms)

    def _loop(self, steps: Sequence[Var], carried: Sequence[Expr], stores: Sequence[Store]) -> None:
        step, outside, level = steps[0], self._scopes[-1], len(self._scopes) - 1
        totals = [self._fresh(level, self._start(expr)) for expr in carried]
        product = next((expr for expr in carried if expr.op in PRODUCTS), None)
        trips = self._trips(product) if product else step.size
        self._scopes.append(_Scope())
        counter = f"step{level}"
        self._scopes[-1].names[step] = self._fresh(level + 1, f"tl.cast({counter}, {self._kind})")
        self._loops(steps[1:], stores, [expr.args[1] for expr in carried if stores])
        for expr, total in zip(carried, totals, strict=True):
            if expr.op == "dot":
                left = self._widened(expr.args[0], [self._grid.rows.lane, expr.args[3]])
                right = self._widened(expr.args[1], [expr.args[4], self._grid.columns.lane])
                how = "out_dtype=tl.float64" if expr.kind == FLOAT64 else f'input_precision="{expr.args[6]}"'
                update = f"tl.dot({left.text}, {right.text}, {total.text}, {how})"
            else:
                update = f"parts.{expr.args[0]}({total.text}, {self._value(expr.args[1]).text})"
            self._scopes[-1].lines.append(f"{total.text} = {update}")
        stages = "" if product or self._grid.stages == 1 else f", num_stages={self._grid.stages}"
        outside.lines += [
            f"for {counter} in tl.range({trips}{stages}):",
            *(f"    {line}" for line in self._scopes.pop().lines),
        ]
        outside.names.update(zip(carried, totals, strict=True))

    def _start(self, carried: Expr) -> str:
        if carried.op == "mend":
            return f"tl.where({self._sums_to_nan(carried.args[3])}, 0, {self._value(carried.args[3]).text})"
        start = identity("sum" if carried.op == "dot" else carried.args[0], carried.kind)
        return f"tl.full({self._shape(carried.vars)}, {_literal(start)}, tl.{carried.kind})"

    def _trips(self, product: Expr) -> str | int:
        most = product.args[2].size
        if product.op == "mend":
            return f"tl.where({self._sums_to_nan(product.args[3])}, {most}, 0)"
        return most if product.args[5].op == "const" else self._value(product.args[5]).text

    def _sums_to_nan(self, tile: Expr) -> str:
        return self._let(("sums_to_nan", tile), "parts.sums_to_nan({})", self._value(tile)).text

    def _store(self, stores: Sequence[Store], terms: Sequence[Expr]) -> None:
        """All values and loads first, so that an output may be the memory of an input.

        A value is stored after those made from it: Triton may otherwise make them from its store's copy, too early.
        """
        texts = []
        for store in stores:
            pointer, value = self._pointer(store.target, store.address, store.vars), self._value(store.value)
            call = "parts.store_down" if self._runs_down(store.address) else "tl.store"
            mask = "" if store.mask is TRUE and call == "tl.store" else f", {self._value(store.mask).text}"
            texts.append((store.value.weight, f"{call}({pointer.text}, {value.text}{mask})"))
        lines = [text for _, text in sorted(texts, key=lambda each: -each[0])]
        for expr in walk(terms, lambda expr: not self._known(expr)):
            if expr.op == "load":
                self._value(expr)
        self._scopes[-1].lines += ["tl.debug_barrier()"] * bool(lines and self._needs_barrier) + lines

    def _value(self, root: Expr) -> _Name:
        for expr in walk([root], lambda expr: not self._known(expr)):
            self._define(expr)
        name = self._known(root)
        assert name
        return name

    def _define(self, expr: Expr) -> _Name:
        if expr.op == "const":
            return self._let(expr, f"tl.full([], {_literal(expr)}, tl.{expr.kind})")
        if expr.op == "load":
            buffer, address, mask = expr.args
            pointer = self._pointer(buffer, address, expr.vars)
            if self._runs_down(address):
                return self._let(expr, "parts.load_down({}, {})", pointer, self._value(mask))
            if mask is TRUE:
                return self._let(expr, "tl.load({})", pointer)
            return self._let(expr, "tl.load({}, {}, 0)", pointer, self._value(mask))
        if expr.op == "piece":
            dot, _, columns = expr.args
            (lane,) = columns.vars
            return self._let(expr, f"parts.columns({{}}, {columns.constant}, {lane.size})", self._value(dot))
        if expr.op == "collapse":
            how, value, lane = expr.args
            others = self._lanes(expr.vars)
            form = f"tl.reduce({{}}, {self._axis[lane] if others else None}, parts.{how}, keep_dims={bool(others)})"
            return self._let(expr, form, self._widened(value, [lane, *others]))
        operands = [
            self._value(arg)
            if isinstance(arg, Expr)
            else self._index(arg)
            if isinstance(arg, Index)
            else _Name(str(arg))
            for arg in expr.args
        ]
        form = _FORMS.get(expr.op) or f"tl.{expr.op}({', '.join(['{}'] * len(operands))})"
        return self._let(expr, form.replace("{kind}", expr.kind), *operands)

    def _widened(self, expr: Expr, lanes: Sequence[Var]) -> _Name:
        name = self._value(expr)
        if expr.vars.issuperset(lanes):
            return name
        return self._let((expr, *lanes), f"tl.broadcast_to({{}}, {self._shape(lanes)})", name)

    def _pointer(self, buffer: Buffer, address: Index, covered: frozenset[Var]) -> _Name:
        """The constant comes last, so that it can become an instruction's offset."""
        pointer = self.buffers.setdefault(buffer, _Name(f"p{len(self.buffers)}"))
        missing = [self._let(("0", lane), "{} * 0", self._atom(lane)) for lane in self._lanes(covered - address.vars)]
        for part in self._parts(address) + missing + [_Name(str(address.constant))] * bool(address.constant):
            pointer = self._let((pointer, part), "{} + {}", pointer, part)
        return pointer

    def _runs_down(self, address: Index) -> bool:
        """Whether a tile's addresses are close down its columns, in a way that Triton cannot see.

        It misses runs of odd length, such as a 7x7 image, and steps of two, and then lays a warp along the last axis.
        """
        lanes = self._lanes(address.vars)
        units = [atom for atom, factor in address.terms.items() if factor == 1 and not atom.vars.isdisjoint(lanes)]
        if len(lanes) < 2 or any(map(_has_even_runs, units)):
            return False
        nearest = min(lanes, key=address.stride)
        return self._axis[nearest] == 0 and address.stride(nearest) <= _CLOSE

    def _index(self, index: Index) -> _Name:
        total, *rest = self._parts(index) + [_Name(str(index.constant))] * bool(index.constant or not index.terms)
        for part in rest:
            total = self._let((total, part), "{} + {}", total, part)
        return total

    def _parts(self, index: Index) -> list[_Name]:
        """The sums of the terms that have one shape and belong to one loop, outermost and smallest first."""
        groups: dict[tuple[int, int, tuple[int, ...]], list[tuple[_Name, int]]] = defaultdict(list)
        for atom, factor in index.terms.items():
            name, axes = self._atom(atom), tuple(self._axis[lane] for lane in self._lanes(atom.vars))
            groups[name.level, len(axes), axes].append((name, factor))
        parts = []
        for _, terms in sorted(groups.items()):
            terms.sort(key=lambda term: (-term[1], term[0]))
            form = " + ".join("{}" if factor == 1 else f"{{}} * {factor}" for _, factor in terms)
            parts.append(terms[0][0] if form == "{}" else self._let(tuple(terms), form, *(name for name, _ in terms)))
        return parts

    def _atom(self, atom: Atom) -> _Name:
        if name := self._known(atom):
            return name
        if isinstance(atom, Lookup):
            return self._let(atom, f"{{}}.to({self._kind})", self._value(atom.value))
        if isinstance(atom, Digit):
            form = "{}" + f" // {atom.divisor}" * (atom.divisor > 1) + f" % {atom.modulus}" * bool(atom.modulus)
            return self._let(atom, form, self._index(atom.base))
        if atom in self._chunks:
            return self._index(self._chunks[atom])
        if atom is self._program:
            return self._let(atom, f"{atom.size - 1} - " * self._backward + f"program.to({self._kind})")
        axis = "" if self._is_flat else ("[:, None]", "[None, :]")[self._axis[atom]]
        return self._let(atom, f"tl.arange(0, {atom.size}).to({self._kind}){axis}")

    def _lanes(self, used: Iterable[Var]) -> list[Var]:
        return [lane for lane in self._axis if lane in used and lane.size > 1]

    def _shape(self, used: Iterable[Var]) -> list[int]:
        lanes = self._lanes(used)
        if self._is_flat or not lanes:
            return [lane.size for lane in lanes]
        return [math.prod(lane.size for lane in lanes if self._axis[lane] == axis) for axis in range(2)]

    def _known(self, key: Hashable) -> _Name | None:
        return next((scope.names[key] for scope in self._scopes if key in scope.names), None)

    def _let(self, key: Hashable, form: str, *operands: _Name) -> _Name:
        if name := self._known(key):
            return name
        name = self._fresh(
            max((each.level for each in operands), default=0), form.format(*(each.text for each in operands))
        )
        self._scopes[name.level].names[key] = name
        return name

    def _fresh(self, level: int, text: str) -> _Name:
        self._count += 1
        self._scopes[level].lines.append(f"v{self._count} = {text}")
        return _Name(f"v{self._count}", level)


def _has_even_runs(atom: Atom) -> bool:
    return isinstance(atom, Var) or (isinstance(atom, Digit) and atom.divisor == 1 and atom.size % 2 == 0)


def _literal(constant: Expr) -> str:
    (value,) = constant.args
    return repr(value) if math.isfinite(value) else f'float("{value}")'


def _reach(index: Index) -> int:
    """A bound on every partial sum of the index and of its digits' bases."""
    own = index.high - index.low + abs(index.constant)
    return max([own, *(_reach(atom.base) for atom in index.terms if isinstance(atom, Digit))])
