"""The axes of a product, and how its factors lie along them in memory."""

from dataclasses import dataclass, replace

from hipserve.engines.fusion.expr import TRUE, Expr, loads, rewrite, walk, width
from hipserve.engines.fusion.program import Coordinates, Program
from hipserve.engines.index import Digit, Index, Var, spread, variables, volume

_WORTH_A_LAUNCH = 2**19  # float32 products for each processor
_ROWS_WORTH_A_COPY = 128
_LINE = 128  # bytes


@dataclass(frozen=True)
class Axes:
    batch: Coordinates
    rows: Coordinates
    columns: Coordinates
    summed: Coordinates
    is_term: Expr = TRUE  # elsewhere one factor is zero, and the product must not count even if the other is infinite

    @property
    def groups(self) -> list[tuple[Var, ...]]:
        return [variables(group) for group in (self.batch, self.rows, self.columns, self.summed)]

    @property
    def result(self) -> Coordinates:
        return [*self.batch, *self.rows, *self.columns]


def run(factor: Expr, axes: Axes) -> int:
    """How many terms in a row need no coordinates of their own, for the factor's address or its mask."""
    summed = variables(axes.summed)
    depth = Var(volume(summed))
    found = walk(rewrite([factor], spread(depth.index, summed)))
    atoms = (atom for expr in found for arg in expr.args if isinstance(arg, Index) for atom in arg.terms)
    return summed[-1].size if any(isinstance(atom, Digit) and depth in atom.vars for atom in atoms) else depth.size


def is_interleaved(factor: Expr, axes: Axes) -> bool:
    """Whether members of the batch share lines of memory."""
    batch, _, _, summed = axes.groups
    streams = (load for load in loads([factor]) if summed[-1] in load.args[1].vars)
    steps = (load.args[1].terms.get(var, 0) * width(load.kind) for load in streams for var in batch)
    return any(0 < step < _LINE for step in steps)


def along_columns(program: Program, left: Expr, right: Expr, axes: Axes) -> tuple[Expr, Expr, Axes]:
    """For a product without matrix cores, where Triton does not swizzle shared memory and lanes run over columns.

    A right factor that lies along the sum would put all lanes on one bank, so it is transposed first. Where few rows
    would use that copy, the factors change sides, and the smaller one is transposed if need be.
    """
    batch, rows, columns, depth = map(volume, axes.groups)
    is_small = batch * rows * columns * depth < _WORTH_A_LAUNCH * program.target.processors
    if is_small or program.style.frugal or not _lies_along_sum(right, axes):
        return left, right, axes
    if rows < min(columns, _ROWS_WORTH_A_COPY) and _is_read_once(left):
        left, right, axes = right, left, replace(axes, rows=axes.columns, columns=axes.rows)
    if _lies_along_sum(right, axes) and _is_read_once(right):
        at = [index for index in (*axes.batch, *axes.summed, *axes.columns) if index.vars & right.vars]
        right = program.keep(right, at, is_pinned=True)
    return left, right, axes


def _lies_along_sum(factor: Expr, axes: Axes) -> bool:
    _, _, columns, summed = axes.groups
    return any(load.args[1].stride(summed[-1]) == 1 < load.args[1].stride(columns[-1]) for load in loads([factor]))


def _is_read_once(factor: Expr) -> bool:
    """False for a convolution's overlapping windows, of which a copy would be many times the input."""
    return any(volume(factor.vars) * width(load.kind) <= load.args[0].slot.nbytes for load in loads([factor]))
