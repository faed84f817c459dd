"""Reductions over a program's steps and lanes, and over several programs. All of them add in a fixed order."""

import math
from collections.abc import Sequence
from dataclasses import replace

from hipserve.engines.contract import Slot
from hipserve.engines.fusion.expr import (
    TRUE,
    Buffer,
    Expr,
    const,
    load,
    make,
    maximum,
    minimum,
    number,
    rewrite,
    where,
    width,
)
from hipserve.engines.fusion.grids import Span
from hipserve.engines.fusion.program import identity, written_out
from hipserve.engines.fusion.statement import Statement, Store
from hipserve.engines.index import ZERO, Index, Var, flatten, volume


class Parts:
    """Each program stores its part of a reduction over `spans`, and `follow_ups` combine the parts."""

    def __init__(self, spans: Sequence[Span], kept: Sequence[Var]) -> None:
        self._spans, self._kept, self._part = spans, tuple(kept), Var(volume(span.chunk for span in spans))
        # Where there are results enough to fill the device, a thread adds up all the parts of its own.
        self._is_unrolled = self._part.size <= min(max(volume(kept) // 2048, 4), 48)
        self.follow_ups: list[Statement] = []

    def split(self, how: str, result: Store) -> list[Store]:
        own, term = self._scratch(result.value)
        if how != "spread":
            self._combine(how, replace(result, value=term))
            return [own]
        # The parts' own spreads, and that of their means.
        span = self._spans[-1]
        sums, total = self._scratch(make("reduce", term.kind, "sum", *result.value.args[1:]))
        count = _count(span, self._part.index % span.chunk.size, term.kind)
        if count.op == "const" and not self._is_unrolled:  # equal parts need no second pass
            between, within = self._combined("spread", total / count), self._combined("sum", term)
            self.follow_ups.append(Statement(replace(result, value=between * count + within), self._kept))
        else:
            distance = total / count - self._combined("sum", total) / math.prod(each.size for each in self._spans)
            self._combine("sum", replace(result, value=term + count * distance * distance))
        return [own, sums]

    def _position(self, *leading: Index) -> Index:
        return flatten(
            [*leading, *(var.index for var in self._kept)], [1] * len(leading) + [var.size for var in self._kept]
        )

    def _scratch(self, value: Expr) -> tuple[Store, Expr]:
        """The store of this program's part, and the load of any part."""
        buffer = Buffer(Slot(volume((self._part, *self._kept)) * width(value.kind)), value.kind)
        own = flatten([span.chunk.index for span in self._spans], [span.chunk.size for span in self._spans])
        return Store(buffer, self._position(own), value), load(buffer, self._position(self._part.index))

    def _combined(self, how: str, term: Expr) -> Expr:
        result = Store(Buffer(Slot(volume(self._kept) * width(term.kind)), term.kind), self._position(), term)
        self._combine(how, result)
        return load(result.target, result.address)

    def _combine(self, how: str, result: Store) -> None:
        if self._is_unrolled:
            self.follow_ups.append(
                Statement(replace(result, value=written_out(how, result.value, self._part)), self._kept)
            )
        else:
            self.follow_ups.append(Statement(result, self._kept, (self._part,), how))


def _count(span: Span, chunk: Index, kind: str) -> Expr:
    """How many elements a program has."""
    if span.size % span.per_program == 0 or span.chunk.size == 1:
        return const(min(span.per_program, span.size), kind)
    return minimum(span.size - number(chunk * span.per_program), span.per_program).to(kind)


def _over_steps(how: str, value: Expr, span: Span) -> Expr:
    return make("accumulate", value.kind, how, value, span.step) if span.step.size > 1 else value


def _over_lanes(how: str, value: Expr, span: Span) -> Expr:
    return make("collapse", value.kind, how, value, span.lane) if span.lane.size > 1 else value


def within_program(how: str, value: Expr, span: Span, tail: Expr) -> Expr:
    """Over a program's chunk. `tail` is false past the end of the span."""
    if how == "spread":
        return _spread(value, span, tail)
    return _over_lanes(how, _over_steps(how, where(tail, value, identity(how, value.kind)), span), span)


def _spread(value: Expr, span: Span, tail: Expr) -> Expr:
    """In one pass. Each lane measures from its first element, so a large mean cancels before it is squared."""
    count = _count(span, span.chunk.index, value.kind)
    if span.step.size == 1:
        distance = value - within_program("sum", value, span, tail) / count
        return within_program("sum", distance * distance, span, tail)
    (origin,) = rewrite([where(tail, value, 0)], {span.step: ZERO})
    distance = where(tail, value - origin, 0)
    own = const(span.step.size, value.kind) if tail is TRUE else _over_steps("sum", tail.to(value.kind), span)
    total = _over_steps("sum", distance, span)
    shift = total / maximum(own, 1)
    mean = origin + shift
    apart = mean - _over_lanes("sum", own * mean, span) / count
    within = maximum(_over_steps("sum", distance * distance, span) - total * shift, 0)
    return _over_lanes("sum", within + own * apart * apart, span)
