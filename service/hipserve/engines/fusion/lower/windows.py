"""Sliding windows: which of them cover an element, and how a thread shares loads between neighbouring ones."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from hipserve.engines.fusion.blocks import block_size
from hipserve.engines.fusion.expr import Expr, below, walk
from hipserve.engines.fusion.program import MOST_UNROLLED_TAPS, Coordinates, Program
from hipserve.engines.fusion.statement import Statement
from hipserve.engines.index import Index, variables

_FEWEST_THREADS = 1024  # for each processor
_MOST_UNROLLED_OPS = 6000  # compile time grows with the square of a kernel's length


@dataclass(frozen=True)
class Covering:
    """Along one axis. Only every `period`-th tap can reach a given element, so the others are never visited."""

    position: Index
    taps: int
    stride: int
    padding: int
    dilation: int = 1

    @property
    def period(self) -> int:
        return self.stride // math.gcd(self.stride, self.dilation)

    @property
    def most(self) -> int:
        return -(-self.taps // self.period)

    @property
    def first_tap(self) -> Index:
        common = self.stride // self.period
        return (self.position + self.padding) // common * pow(self.dilation // common, -1, self.period) % self.period

    @property
    def count(self) -> Index:
        """How many taps reach the element, if it `is_reached` at all."""
        return (self.first_tap * -1 + (self.taps + self.period - 1)) // self.period

    @property
    def is_reached(self) -> Expr:
        return below((self.position + self.padding) % (self.stride // self.period), 1)

    def tap(self, turn: Index) -> Index:
        return self.first_tap + turn * self.period

    def window(self, turn: Index) -> Index:
        last = (self.position + self.padding - self.first_tap * self.dilation * (self.dilation > 1)) // self.stride
        return last - turn * (self.period * self.dilation // self.stride)

    def exists(self, turn: Index) -> Expr:
        return self.is_reached & below(self.tap(turn), self.taps)


def share_loads(
    program: Program, statement: Statement, at: Coordinates, window: Sequence[int], stride: Sequence[int], work: int = 1
) -> None:
    """Let a thread compute several neighbours along `at`, but not along the axis that lanes run over.

    `work` says how many times longer the kernel is than this statement.
    """
    if math.prod(window) > MOST_UNROLLED_TAPS or not variables(at):
        return
    innermost = min(statement.axes, key=statement.store.address.stride)
    overlapping = variables(index for index, size, step in zip(at, window, stride, strict=True) if size > step)
    statement.vectorized = innermost not in variables(at) and innermost.size % 2 == 0
    budget, wanted = program.style.unroll, overlapping
    if not statement.vectorized:  # neighbours are all the work that a thread has
        budget, wanted = budget * (2 if overlapping else 1), variables(at)
    budget = min(budget, statement.size // (_FEWEST_THREADS * program.target.processors))
    budget = max(min(budget, _MOST_UNROLLED_OPS // (len(walk([statement.store.value])) * work)), 1)
    candidates = sorted((var for var in wanted if var is not innermost), key=lambda var: var.size)
    statement.unroll = dict.fromkeys(statement.axes, 1)
    for position, var in enumerate(candidates):
        share = min(int(budget ** (1 / (len(candidates) - position)) * 1.2), budget)
        statement.unroll[var] = block_size(var.size, share)
        budget //= statement.unroll[var]
