"""Which windows cover an input element: what the gradients of pooling and convolution gather from."""

import math
from dataclasses import dataclass

from hipserve.engines.fusion.expr import Expr, below
from hipserve.engines.index import Index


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
