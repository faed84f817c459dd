"""A sum of products, on the matrix cores where its types allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hipserve.engines.contraction import tiles
from hipserve.engines.contraction.epilogue import Epilogue
from hipserve.engines.fusion.expr import FLOAT32, INT32, INT64, Expr, const, loads, make, rewrite, walk, width
from hipserve.engines.fusion.lower.arithmetic import real_kind
from hipserve.engines.fusion.program import Coordinates, Program, position
from hipserve.engines.fusion.statement import Product, Statement, Store, Tiles
from hipserve.engines.index import Digit, Index, Var, spread, variables, volume
from hipserve.graph import DataType, Node

_HAS_TF32 = ("sm_80", "sm_90", "gfx942", "interpreter")
_WORTH_A_LAUNCH = 2**19  # float32 products for each processor
_WORTH_A_PASS = 2**14  # elements of the result for each processor
_ROWS_WORTH_A_COPY = 128


@dataclass(frozen=True)
class Axes:
    batch: Coordinates
    rows: Coordinates
    columns: Coordinates
    summed: Coordinates

    @property
    def groups(self) -> list[tuple[Var, ...]]:
        return [variables(group) for group in (self.batch, self.rows, self.columns, self.summed)]

    @property
    def result(self) -> Coordinates:
        return [*self.batch, *self.rows, *self.columns]


def factor_kind(node: Node, types: Sequence[DataType]) -> str:
    """The narrowest type that holds factors of these types exactly."""
    if not any(each.is_float for each in types):
        return INT64
    wide = {each for each in types if each.bits > 8} | {
        DataType.BFLOAT16 for each in types if each is DataType.FP8_E8M0
    }
    if real_kind(node) == FLOAT32 and wide <= {DataType.HALF}:
        return "float16"
    return "bfloat16" if real_kind(node) == FLOAT32 and wide == {DataType.BFLOAT16} else real_kind(node)


def term(left: Expr, right: Expr, kind: str) -> Expr:
    """One product, in the type that it is summed in."""
    kind = FLOAT32 if width(kind) == 2 else kind
    return left.to(kind) * right.to(kind)


@dataclass(frozen=True)
class Multiplier:
    """Writes the products of one step into its program."""

    program: Program
    allow_tf32: bool
    epilogue: Epilogue
    operand_bytes: int

    def tiles(
        self,
        kind: str,
        batch: int,
        rows: int,
        columns: int,
        depth: int,
        run: int,
        can_split: bool,
        is_scattered: bool = False,
    ) -> Tiles:
        style, epilogue, size = self.program.style, self.epilogue, batch * rows * columns
        is_large = size >= _WORTH_A_PASS * self.program.target.processors
        is_alone = (is_large and epilogue.is_faster_apart(depth) and not style.frugal) != style.other_epilogue
        moved = epilogue.stored + epilogue.loaded * (not is_alone)
        problem = tiles.Problem(
            batch,
            rows,
            columns,
            depth,
            run,
            item=min(width(kind), 4),
            on_matrix_cores=width(kind) == 2 or self._precision(kind) == "tf32",
            epilogue=moved,
            sums=0 if is_alone else epilogue.sums,
            traffic=self.operand_bytes + int(moved * size),
            can_split=can_split and not style.frugal,
            is_scattered=is_scattered,
        )
        ranking = tiles.ranked(problem, self.program.target)
        cut = ranking[min(style.rank, len(ranking) - 1)]
        return replace(cut, is_alone=is_alone and cut.splits == 1)  # a split one's epilogue is apart already

    def sum(
        self,
        left: Expr,
        right: Expr,
        kind: str,
        axes: Axes,
        terms: Expr | None = None,
        granule: int = 1,
        cut: Tiles | None = None,
    ) -> Expr:
        """Only the first `terms` products count, where given: a multiple of `granule`. The rest must be zero."""
        groups = axes.groups
        if kind not in (FLOAT32, "float16", "bfloat16") or volume(groups[3]) == 1:
            return self.direct(left, right, kind, axes)
        if terms is None and self._lacks_matrix_cores(kind):
            left, right, axes = self._along_columns(left.to(kind), right.to(kind), axes)
            groups = axes.groups
        batch, rows, columns, depth = map(volume, groups)
        run = groups[3][-1].size
        cut = cut or self.tiles(kind, batch, rows, columns, depth, run, terms is None, _is_scattered(right, axes))
        value = make("factors", FLOAT32, left.to(kind), right.to(kind), terms or const(depth, INT32))
        product = Product(groups[0], groups[1], groups[2], cut, self._precision(kind), granule)
        store = Store(self.program.buffer(FLOAT32, axes.result), position(axes.result), value)
        return self.program.assign(Statement(store, variables(axes.result), groups[3], "sum", product))

    def direct(self, left: Expr, right: Expr, kind: str, axes: Axes) -> Expr:
        """With plain arithmetic."""
        return self.program.fold("sum", term(left, right, kind), axes.result, axes.summed)

    def _lacks_matrix_cores(self, kind: str) -> bool:
        return kind == FLOAT32 and self._precision(kind) == "ieee" and self.program.target.warp_size == 32

    def _along_columns(self, left: Expr, right: Expr, axes: Axes) -> tuple[Expr, Expr, Axes]:
        """Without matrix cores, Triton does not swizzle shared memory, and a warp's lanes run over the columns.

        A right factor that lies along the sum would put them all on one bank, so it is transposed first. Where few
        rows would use that copy, the factors change sides, and the smaller one is transposed if need be.
        """
        batch, rows, columns, depth = map(volume, axes.groups)
        is_small = batch * rows * columns * depth < _WORTH_A_LAUNCH * self.program.target.processors
        if is_small or self.program.style.frugal or not _lies_along_sum(right, axes):
            return left, right, axes
        if rows < min(columns, _ROWS_WORTH_A_COPY) and _is_read_once(left):
            left, right, axes = right, left, replace(axes, rows=axes.columns, columns=axes.rows)
        if _lies_along_sum(right, axes) and _is_read_once(right):
            at = [index for index in (*axes.batch, *axes.summed, *axes.columns) if index.vars & right.vars]
            right = self.program.keep(right, at, is_pinned=True)
        return left, right, axes

    def _precision(self, kind: str) -> str:
        return "tf32" if kind == FLOAT32 and self.allow_tf32 and self.program.target.name in _HAS_TF32 else "ieee"


def _lies_along_sum(factor: Expr, axes: Axes) -> bool:
    _, _, columns, summed = axes.groups
    addresses = [load.args[1] for load in loads([factor])]
    return bool(columns) and any(each.stride(summed[-1]) == 1 < each.stride(columns[-1]) for each in addresses)


def _is_read_once(factor: Expr) -> bool:
    """False for a convolution's overlapping windows, of which a copy would be many times the input."""
    return any(volume(factor.vars) * width(load.kind) <= load.args[0].slot.nbytes for load in loads([factor]))


def _is_scattered(factor: Expr, axes: Axes) -> bool:
    """Whether each term of a step must work out its own coordinates, for its address or its mask."""
    summed = axes.groups[3]
    depth = Var(volume(summed))
    found = walk(rewrite([factor], spread(depth.index, summed)))
    atoms = (atom for expr in found for arg in expr.args if isinstance(arg, Index) for atom in arg.terms)
    return summed[-1].size % 32 != 0 and any(isinstance(atom, Digit) and depth in atom.vars for atom in atoms)
