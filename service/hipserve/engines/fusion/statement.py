"""The form that every node is lowered to: assignments over index variables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from hipserve.engines.contract import Launch
from hipserve.engines.fusion.expr import TRUE, Buffer, Expr, LoadRule, number, rewrite, walk
from hipserve.engines.index import Index, Var, volume
from hipserve.engines.precision import Precision


@dataclass(frozen=True)
class Store:
    target: Buffer
    address: Index
    value: Expr
    mask: Expr = TRUE

    @property
    def roots(self) -> list[Expr]:
        return [self.value, self.mask, number(self.address)]

    @property
    def vars(self) -> frozenset[Var]:
        return self.address.vars | self.value.vars | self.mask.vars

    @cached_property
    def expressions(self) -> list[Expr]:
        return walk(self.roots)

    @cached_property
    def loads(self) -> list[Expr]:
        return [expr for expr in self.expressions if expr.op == "load"]

    def rewritten(self, bindings: dict[Var, Index], on_load: LoadRule | None = None) -> Store:
        return self.with_roots(rewrite(self.roots, bindings, on_load))

    def with_roots(self, roots: Sequence[Expr]) -> Store:
        value, mask, address = roots
        return Store(self.target, address.args[0] if address.op == "index" else Index({}, address.args[0]), value, mask)


@dataclass(frozen=True)
class Tiles:
    """How a matrix product is cut up."""

    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    splits: int = 1
    persistent: int = 0  # programs for each processor, where they loop over the tiles
    is_transposed: bool = False  # the factors change sides, so a tile's rows are the product's columns
    is_alone: bool = False  # whether the epilogue leaves its large operands and its sums to the next kernel


@dataclass(frozen=True)
class Product:
    """Marks a sum whose value is a "factors" expression, to run on the matrix cores.

    Its arguments are the two factors, the number of terms, and a mask of those that count.
    The left factor depends on `batch`, `rows` and the summed variables, the right one on `batch`, `columns` and those.
    Where the tiles are transposed, all of these have changed sides already.
    """

    batch: tuple[Var, ...]
    rows: tuple[Var, ...]
    columns: tuple[Var, ...]
    tiles: Tiles
    precision: Precision
    granule: int  # divides the number of terms, which may depend on `batch`
    is_interleaved: bool  # members of the batch share lines of memory, as small groups of channels do


@dataclass(eq=False)
class Statement:
    """For every point of `axes`, store the value, or its reduction over `over`."""

    store: Store
    axes: tuple[Var, ...]
    over: tuple[Var, ...] = ()
    # "sum", "product", "maximum", "minimum", or "spread": the sum of squared distances from the mean
    reduce: str | None = None
    product: Product | None = None
    unroll: dict[Var, int] = field(default_factory=dict)  # neighbours that one thread computes, to share their loads
    vectorized: bool = True  # false where windows slide along the lanes, so that loads are not aligned
    is_pinned: bool = False  # never inlined
    after: tuple[Statement, ...] = ()  # earlier writers of the same elements

    @property
    def size(self) -> int:
        return volume(self.axes + self.over)

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(load.args[0] for load in self.store.loads))

    @property
    def target(self) -> Buffer:
        return self.store.target


@dataclass(eq=False)
class Handwritten:
    """A launch that fills one buffer from others, and fuses with nothing."""

    launch: Launch
    target: Buffer
    reads: list[Buffer]
    after: tuple[Statement, ...] = ()
