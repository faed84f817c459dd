"""Turns a kernel's statements into stores of tiles, with the reductions spelled out in loops and lanes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from hipserve.engines.contract import Slot
from hipserve.engines.fusion import grids
from hipserve.engines.fusion.expr import (
    INT32,
    TRUE,
    Buffer,
    Expr,
    below,
    const,
    every,
    load,
    make,
    masked,
    maximum,
    minimum,
    number,
    rewrite,
    walk,
    where,
)
from hipserve.engines.fusion.grids import Grid, Span
from hipserve.engines.fusion.kernel import Kernel, Member
from hipserve.engines.fusion.program import identity, width
from hipserve.engines.fusion.statement import Statement, Store
from hipserve.engines.index import ZERO, Index, Var, flatten, spread, volume


@dataclass(frozen=True)
class Tiled:
    grid: Grid
    stores: list[Store]
    second_depth: Var  # the lanes of a product's depth in its right factor, where they run down and not across
    follow_ups: list[Statement]  # they combine partial results


def tile(kernel: Kernel, is_needed: Callable[[Buffer], bool]) -> Tiled:
    """`is_needed` tells whether anything outside the kernel reads a buffer."""
    kernel.arrange()
    return _Tiler(kernel, is_needed).tiled


class _Tiler:
    def __init__(self, kernel: Kernel, is_needed: Callable[[Buffer], bool]) -> None:
        self._kernel = kernel
        self._depths = [Var(volume(kernel.members[0].statement.over) if kernel.product else 1) for _ in range(2)]
        self._values: dict[Buffer, Expr] = {}
        placed = [(member, self._place(member)) for member in kernel.members]
        placed = [(member, store) for member, store in placed if member.is_partial or is_needed(store.target)]
        self._grid = grid = self._choose_grid([store for _, store in placed])
        self._spans = dict(zip(kernel.domain, (grid.outer, grid.rows, grid.columns), strict=True))
        self._second_depth = Var(grid.depth.lane.size)
        self._follow_ups: list[Statement] = []
        self._parts: dict[tuple[Var, ...], Var] = {}
        stores = [
            each for member, store in placed for each in (self._split(member, store) if member.is_partial else [store])
        ]
        if not kernel.product:
            stores = [
                store.rewritten({kernel.outer: ZERO + each}) for each in range(kernel.outer.size) for store in stores
            ]
        self.tiled = Tiled(grid, self._to_tiles(stores), self._second_depth, self._follow_ups)

    def _place(self, member: Member) -> Store:
        """In the kernel's variables, with what the kernel computes used directly and not read back."""

        def forward(_: Expr, buffer: Buffer, address: Index, mask: Expr) -> Expr:
            return where(mask, self._values[buffer], 0) if buffer in self._values else load(buffer, address, mask)

        statement = member.statement
        store = statement.store.rewritten(member.bindings, forward)
        value = store.value
        if statement.product:
            *factors, terms = value.args
            pairs = zip(factors, self._depths, strict=True)
            factors = [rewrite([factor], spread(depth.index, statement.over))[0] for factor, depth in pairs]
            covered = [var.index for var in self._kernel.domain]
            value = make(
                "reduce", value.kind, "dot", make("factors", value.kind, *factors, terms, *covered), *self._depths
            )
        elif statement.reduce:
            value = make("reduce", value.kind, statement.reduce, value, member.across[-1])
        self._values[store.target] = value
        return replace(store, value=value)

    def _choose_grid(self, stores: list[Store]) -> Grid:
        kernel = self._kernel
        if kernel.product:
            return grids.product(*(var.size for var in kernel.domain), self._depths[0].size, kernel.product.tiles)
        found = walk(root for store in stores for root in store.roots)
        if kernel.shape:
            reads_twice = any(
                child.op == "reduce"
                or (kernel.columns not in child.vars and child.weight > 1 and _has_reduction(child))
                for expr in found
                if kernel.columns in expr.vars
                for child in expr.children
            )
            is_crossed = any(kernel.rows in member.across for member in kernel.members)
            return kernel.shape.grid(kernel.style, reads_twice, is_crossed)
        narrowest = min((width(expr.kind) for expr in found if expr.op == "load" and expr.vars), default=4)
        per_thread = max(16 // min(narrowest, *(width(store.target.kind) for store in stores), 4), 4)
        if kernel.outer.size > 2:
            per_thread //= 2
        if not all(member.statement.vectorized for member in kernel.members):
            per_thread = 1
        return grids.elementwise(kernel.rows.size, kernel.columns.size, min(per_thread, 8), kernel.target, kernel.style)

    def _split(self, member: Member, store: Store) -> list[Store]:
        """Each program stores its part, and follow-up statements combine the parts in a fixed order."""
        spans = [self._spans[var] for var in member.across] or [self._grid.depth]
        kept = tuple(var for var in self._kernel.domain if var not in member.across and var.size > 1)
        chunks = [span.chunk.size for span in spans]
        part = self._parts.setdefault(member.across, Var(volume(span.chunk for span in spans)))
        sizes, at = [part.size, *(var.size for var in kept)], [var.index for var in kept]
        stores = []

        def parts_of(value: Expr) -> Expr:
            buffer = Buffer(Slot(volume((part, *kept)) * width(value.kind)), value.kind)
            stores.append(
                Store(buffer, flatten([flatten([span.chunk.index for span in spans], chunks), *at], sizes), value)
            )
            return load(buffer, flatten([part.index, *at], sizes))

        def follow(target: Store, how: str) -> None:
            over = (part,) if part.size > 1 else ()
            self._follow_ups.append(Statement(target, kept, over, how if over else None))

        how, term = member.statement.reduce or "sum", parts_of(store.value)
        if how == "spread":
            sums = parts_of(make("reduce", term.kind, "sum", *store.value.args[1:]))
            total = Store(Buffer(Slot(volume(kept) * width(term.kind)), term.kind), flatten(at, sizes[1:]), sums)
            follow(total, "sum")
            count = _count(spans[-1], part.index % chunks[-1], term.kind)
            distance = sums / count - load(total.target, total.address) * (1 / volume(member.across))
            how, term = "sum", term + count * distance * distance
        follow(replace(store, value=term), how)
        return stores

    def _to_tiles(self, stores: list[Store]) -> list[Store]:
        bindings = {var: span.index for var, span in self._spans.items()}
        depth = self._grid.depth
        bindings[self._depths[0]] = depth.index
        bindings[self._depths[1]] = depth.index.substitute({depth.lane: self._second_depth.index})
        tails = {var: below(span.index, span.size) for var, span in self._spans.items()}

        def guard(old: Expr, buffer: Buffer, address: Index, mask: Expr) -> Expr:
            return load(buffer, address, mask & every(tail for var, tail in tails.items() if var in old.args[1].vars))

        def spell_out(old: Expr, value: Expr) -> Expr:
            how, _, var, *_ = old.args
            if how == "dot":
                return self._dot(value, [bindings[each] for each in self._depths])
            return (
                _spread(value, self._spans[var], tails[var])
                if how == "spread"
                else _reduce(how, value, self._spans[var], tails[var])
            )

        roots = rewrite([root for store in stores for root in store.roots], bindings, guard, spell_out)
        tiled = []
        for position, old in enumerate(stores):
            new = old.with_roots(roots[3 * position : 3 * position + 3])
            own = every(tails[var] for var, span in self._spans.items() if var in old.vars or span.lane in new.vars)
            tiled.append(replace(new, mask=new.mask & own))
        return tiled

    def _dot(self, factors: Expr, depths: list[Index]) -> Expr:
        product, grid = self._kernel.product, self._grid
        assert product
        terms, lanes = factors.args[2], grid.depth.lane.size
        if terms.op == "const":
            trips, tails = const(grid.depth.step.size, INT32), [below(depth, grid.depth.size) for depth in depths]
        else:
            trips = (terms + (lanes - 1)) // lanes
            tails = [number(depth, terms.kind) < terms if product.granule % lanes else TRUE for depth in depths]
        left, right = (masked(factor, tail) for factor, tail in zip(factors.args, tails, strict=False))
        covered = grid.rows.lane.index + grid.columns.lane.index
        bound = grid.depth.step, grid.depth.lane, self._second_depth
        return make("dot", factors.kind, left, right, *bound, trips, product.precision, covered)


def _has_reduction(expr: Expr) -> bool:
    return any(each.op == "reduce" for each in walk([expr]))


def _count(span: Span, chunk: Index, kind: str) -> Expr:
    """How many elements a program has."""
    if span.size % span.per_program == 0 or span.chunk.size == 1:
        return const(min(span.per_program, span.size), kind)
    return minimum(span.size - number(chunk * span.per_program), span.per_program).to(kind)


def _over_steps(how: str, value: Expr, span: Span) -> Expr:
    return make("accumulate", value.kind, how, value, span.step) if span.step.size > 1 else value


def _over_lanes(how: str, value: Expr, span: Span) -> Expr:
    return make("collapse", value.kind, how, value, span.lane) if span.lane.size > 1 else value


def _reduce(how: str, value: Expr, span: Span, tail: Expr) -> Expr:
    return _over_lanes(how, _over_steps(how, where(tail, value, identity(how, value.kind)), span), span)


def _spread(value: Expr, span: Span, tail: Expr) -> Expr:
    """In one pass. Each lane measures from its own first element, so a large mean cancels before anything is squared."""
    count = _count(span, span.chunk.index, value.kind)
    if span.step.size == 1:
        distance = value - _reduce("sum", value, span, tail) / count
        return _reduce("sum", distance * distance, span, tail)
    (origin,) = rewrite([where(tail, value, 0)], {span.step: ZERO})
    distance = where(tail, value - origin, 0)
    own = const(span.step.size, value.kind) if tail is TRUE else _over_steps("sum", tail.to(value.kind), span)
    total = _over_steps("sum", distance, span)
    shift = total / maximum(own, 1)
    mean = origin + shift
    apart = mean - _over_lanes("sum", own * mean, span) / count
    within = maximum(_over_steps("sum", distance * distance, span) - total * shift, 0)
    return _over_lanes("sum", within + own * apart * apart, span)
