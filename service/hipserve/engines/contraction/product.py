"""A sum of products, on the matrix cores where its types allow."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from hipserve.engines.contraction import factors, tiles
from hipserve.engines.contraction.epilogue import Epilogue
from hipserve.engines.contraction.factors import Axes
from hipserve.engines.fusion.expr import FLOAT32, FLOAT64, HALVES, INT32, INT64, Expr, const, make, where, width
from hipserve.engines.fusion.lower.arithmetic import real_kind
from hipserve.engines.fusion.program import Program, position
from hipserve.engines.fusion.statement import Product, Statement, Store, Tiles
from hipserve.engines.index import variables, volume
from hipserve.engines.precision import Precision
from hipserve.graph import DataType, Node

_WORTH_A_PASS = 2**14  # elements of the result for each processor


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
    return left.to(_sum_kind(kind)) * right.to(_sum_kind(kind))


def _sum_kind(kind: str) -> str:
    return FLOAT32 if kind in HALVES else kind


@dataclass(frozen=True)
class Multiplier:
    """Writes the products of one step into its program."""

    program: Program
    precision: Precision  # where the factors are float32 or float64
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
        loaded = epilogue.loaded * (not is_alone)
        problem = tiles.Problem(
            batch,
            rows,
            columns,
            depth,
            run,
            item=width(kind),
            precision=self._precision(kind),
            stored=epilogue.stored,
            loaded=loaded,
            sums=0 if is_alone else epilogue.sums,
            traffic=self.operand_bytes + int((epilogue.stored + loaded) * size),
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
        may_reduce = terms is None and not self.program.style.frugal  # a long reduction is slow unless it is split
        has_cores = kind in (FLOAT32, *HALVES) or self._precision(kind) == "float64"
        if not has_cores or not variables(axes.summed) or (may_reduce and _fills_no_tile(axes)):
            return self.direct(left, right, kind, axes)
        left, right = left.to(kind), right.to(kind)
        if terms is None and self._lacks_matrix_cores(kind):
            left, right, axes = factors.along_columns(self.program, left, right, axes)
        batch, rows, columns, summed = axes.groups
        sizes = volume(batch), volume(rows), volume(columns), volume(summed)
        left_run, right_run = factors.run(left, axes), factors.run(right, axes)
        is_scattered = right_run < sizes[3] and right_run % 32 > 0  # or else a step stays within one run
        cut = cut or self.tiles(kind, *sizes, min(left_run, right_run), terms is None, is_scattered)
        is_interleaved = factors.is_interleaved(left, axes)
        if cut.is_transposed:
            left, right, rows, columns = right, left, columns, rows
        value = make("factors", _sum_kind(kind), left, right, terms or const(volume(summed), INT32), axes.is_term)
        product = Product(batch, rows, columns, cut, self._precision(kind), granule, is_interleaved)
        store = Store(self.program.buffer(value.kind, axes.result), position(axes.result), value)
        return self.program.assign(Statement(store, variables(axes.result), summed, "sum", product))

    def direct(self, left: Expr, right: Expr, kind: str, axes: Axes) -> Expr:
        """With plain arithmetic."""
        return self.program.fold("sum", where(axes.is_term, term(left, right, kind), 0), axes.result, axes.summed)

    def _lacks_matrix_cores(self, kind: str) -> bool:
        return kind == FLOAT32 and self._precision(kind) == "ieee" and self.program.target.warp_size == 32

    def _precision(self, kind: str) -> Precision:
        return self.precision if kind in (FLOAT32, FLOAT64) else "ieee"


def _fills_no_tile(axes: Axes) -> bool:
    """A matrix times a vector, or many tiny products. Memory bounds those, and most of a tile would be padding."""
    batch, rows, columns, depth = map(volume, axes.groups)
    return min(rows, columns) == 1 or (rows * columns <= 64 and batch * depth > 1024)
