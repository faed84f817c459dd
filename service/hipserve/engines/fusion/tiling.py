"""Turns a kernel's statements into stores of tiles, with the reductions spelled out in loops and lanes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

from hipserve.engines.fusion import grids, reductions
from hipserve.engines.fusion.expr import (
    FLOAT64,
    INT32,
    PRODUCTS,
    TRUE,
    Buffer,
    Expr,
    below,
    const,
    every,
    load,
    make,
    masked,
    number,
    rewrite,
    walk,
    where,
    width,
)
from hipserve.engines.fusion.grids import Grid
from hipserve.engines.fusion.kernel import Kernel, Member
from hipserve.engines.fusion.statement import Statement, Store
from hipserve.engines.index import ZERO, Index, Var, spread, volume

_SHORT_PRODUCT = 4  # steps


@dataclass(frozen=True)
class Tiled:
    grid: Grid
    early: list[Expr]  # loads that start before a product's loop
    rounds: list[list[Store]]  # each is stored before the next is computed
    piece: Var  # the lanes of the columns in one round
    second_depth: Var  # the lanes of a product's depth in its right factor, where they run down and not across
    retry: Var  # the terms of a product that is summed again
    follow_ups: list[Statement]  # they combine partial results
    overwrites: bool  # whether it stores elements that an earlier kernel stored, as no other kernel does

    @property
    def stores(self) -> list[Store]:
        return [store for stores in self.rounds for store in stores]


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
        self._retry = Var(1)
        self._parts: dict[tuple[Var, ...], reductions.Parts] = {}
        stores = [
            each for member, store in placed for each in (self._split(member, store) if member.is_partial else [store])
        ]
        if not kernel.product:
            stores = [
                store.rewritten({kernel.outer: ZERO + each}) for each in range(kernel.outer.size) for store in stores
            ]
        piece, rounds = self._in_pieces(self._to_tiles(stores))
        follow_ups = [statement for parts in self._parts.values() for statement in parts.follow_ups]
        early, overwrites = self._early_loads(rounds[0], piece), any(each.statement.after for each in kernel.members)
        self.tiled = Tiled(grid, early, rounds, piece, self._second_depth, self._retry, follow_ups, overwrites)

    def _place(self, member: Member) -> Store:
        """In the kernel's variables, with what the kernel computes used directly and not read back."""

        def forward(_: Expr, buffer: Buffer, address: Index, mask: Expr) -> Expr:
            return where(mask, self._values[buffer], 0) if buffer in self._values else load(buffer, address, mask)

        statement = member.statement
        store = statement.store.rewritten(member.bindings, forward)
        value = store.value
        if statement.product:
            across, down = self._depths
            pairs = zip(value.args, (across, down, across, across), strict=True)
            args = [rewrite([arg], spread(depth.index, statement.over))[0] for arg, depth in pairs]
            covered = [var.index for var in self._kernel.domain]
            value = make("reduce", value.kind, "dot", make("factors", value.kind, *args, *covered), *self._depths)
        elif statement.reduce:
            value = make("reduce", value.kind, statement.reduce, value, member.across[-1])
        self._values[store.target] = value
        return replace(store, value=value, mask=store.mask & self._kernel.counts)

    def _choose_grid(self, stores: list[Store]) -> Grid:
        kernel = self._kernel
        if kernel.product:
            batch, rows, columns = (var.size for var in kernel.domain)
            return grids.product(batch, rows, columns, self._depths[0].size, kernel.product)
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
            streams = [width(expr.kind) for expr in found if expr.op == "load" and kernel.columns in expr.vars]
            sums = sum(expr.op == "reduce" and expr.args[2] is kernel.columns for expr in found)
            return kernel.shape.grid(kernel.style, streams, sums, reads_twice, is_crossed)
        narrowest = min((width(expr.kind) for expr in found if expr.op == "load" and expr.vars), default=4)
        per_thread = max(16 // min(narrowest, *(width(store.target.kind) for store in stores), 4), 4)
        ops = len(found) * kernel.outer.size
        per_thread = min(per_thread, 8 if ops < 150 else 4 if ops < 280 else 2)  # long kernels need their registers
        if not all(member.statement.vectorized for member in kernel.members):
            per_thread = 4 if kernel.outer.size == 1 and ops < 150 else 1
        return grids.elementwise(kernel.rows.size, kernel.columns.size, per_thread, kernel.target, kernel.style)

    def _split(self, member: Member, store: Store) -> list[Store]:
        if member.across not in self._parts:
            kept = [var for var in self._kernel.domain if var not in member.across and var.size > 1]
            spans = [self._spans[var] for var in member.across] or [self._grid.depth]
            self._parts[member.across] = reductions.Parts(spans, kept)
        return self._parts[member.across].split(member.statement.reduce or "sum", store)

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
            return reductions.within_program(how, value, self._spans[var], tails[var])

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
        kind = factors.kind
        if product.precision == "float64":
            left, right, kind = left.to(FLOAT64), right.to(FLOAT64), FLOAT64
        covered = grid.rows.lane.index + grid.columns.lane.index
        bound = grid.depth.step, grid.depth.lane, self._second_depth
        dot = make("dot", kind, left, right, *bound, trips, product.precision, covered)
        if (is_term := factors.args[3]) is not TRUE:
            dot = self._mended(dot, where(is_term, left.to(kind) * right.to(kind), 0))
        return make("piece", factors.kind, dot.to(factors.kind), grid.columns.lane, grid.columns.lane.index)

    def _mended(self, dot: Expr, term: Expr) -> Expr:
        """Zero times infinity may have put a NaN in the tile. Then it is summed again, from just its real terms."""
        depth = self._grid.depth
        self._retry = Var(depth.per_program)
        lane = self._retry.index % depth.lane.size
        (term,) = rewrite([term], spread(self._retry.index, [depth.step, depth.lane]) | {self._second_depth: lane})
        return make("mend", dot.kind, "sum", term, self._retry, dot)

    def _early_loads(self, stores: list[Store], piece: Var) -> list[Expr]:
        """A short product would wait twice for memory: for its factors, and then for its epilogue's operands."""
        grid = self._grid
        if not self._kernel.product or grid.depth.step.size > _SHORT_PRODUCT:
            return []
        found = walk((store.value for store in stores), lambda expr: expr.op not in PRODUCTS)
        tiles = [
            expr for expr in found if expr.op == "load" and {grid.rows.lane, piece} <= expr.vars and not expr.passes
        ]
        held = grid.rows.lane.size * piece.size // (grid.warps * self._kernel.target.warp_size)
        return tiles if held * sum(width(expr.kind) for expr in tiles) <= 256 else []

    def _in_pieces(self, stores: list[Store]) -> tuple[Var, list[list[Store]]]:
        """A product's epilogue takes a few columns at a time, or its values would not fit beside the sums."""
        grid, whole = self._grid, self._grid.columns.lane
        held = grid.rows.lane.size * whole.size // (grid.warps * self._kernel.target.warp_size)
        work = sum(
            expr.op != "const" for expr in walk((store.value for store in stores), lambda expr: expr.op not in PRODUCTS)
        )
        # Elements that are stored singly each need an address.
        has_vectors = all(
            each.address.moves_by_vectors(width(each.target.kind)) for each in stores if whole in each.vars
        )
        fits = 32 if work > 16 or not has_vectors else 64 if work > 2 else 128
        pieces = min(held // fits, whole.size // 32)
        sums_columns = any(self._kernel.columns in member.across for member in self._kernel.members)
        if not self._kernel.product or pieces <= 1 or sums_columns:
            return whole, [stores]
        lane = Var(whole.size // pieces)
        starts = range(0, whole.size, lane.size)
        return lane, [[store.rewritten({whole: lane.index + start}) for store in stores] for start in starts]


def _has_reduction(expr: Expr) -> bool:
    return any(each.op == "reduce" for each in walk([expr]))
