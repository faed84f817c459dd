"""Cuts an axis into blocks of neighbours, which one thread takes together to share their loads."""

from hipserve.engines.fusion.expr import INT32, INT64, TRUE, Expr, at_least, below, lookup, minimum, number
from hipserve.engines.fusion.grids import ceil_div
from hipserve.engines.index import Index


def block_size(extent: int, most: int) -> int:
    """A divisor of the extent, unless those are all far below `most`."""
    dividing = max(size for size in range(1, most + 1) if extent % size == 0)
    return dividing if 2 * dividing > most else ceil_div(extent, ceil_div(extent, most))


def in_block(block: Index, within: Index, extent: int) -> tuple[Index, Expr]:
    """A position on the axis, and whether it counts.

    A block that would pass the end moves back, so that it loads nothing out of bounds. What it repeats does not count.
    """
    size = within.high + 1
    start, last = block * size, extent - size
    if start.high == last:
        return start + within, TRUE
    counts = below(start, last) | at_least(within, start.high - last)
    return lookup(minimum(number(start, INT32 if extent < 2**30 else INT64), last), last + 1) + within, counts
