"""Adds rows into a table, in the order given."""

import triton
import triton.language as tl


@triton.jit
def scatter_add(
    sums: tl.tensor,
    updates: tl.tensor,
    rows: tl.tensor,
    count: tl.constexpr,
    extent: tl.constexpr,
    length: tl.constexpr,
    owned: tl.constexpr,
    lanes: tl.constexpr,
) -> None:
    """`sums` is [extent, length] and `updates` [count, length]. A program owns a strip of `owned` rows of `sums`."""
    strips: tl.constexpr = (length + lanes - 1) // lanes
    scan: tl.constexpr = 512
    program = tl.program_id(0).to(tl.int64)
    columns = program % strips * lanes + tl.arange(0, lanes)
    in_row = columns < length
    first = program // strips * owned
    last = tl.minimum(first + owned, extent)
    for row in range(first, last):
        tl.store(sums + row * length + columns, 0, in_row)
    for chunk in range((count + scan - 1) // scan):
        positions = tl.cast(chunk, tl.int64) * scan + tl.arange(0, scan)
        targets = tl.load(rows + positions, positions < count, -1)
        waiting = tl.where((targets >= first) & (targets < last), positions, count)
        position = tl.min(waiting)
        while position < count:
            tl.debug_barrier()  # the last sum may have been stored by another thread
            place = sums + tl.load(rows + position) * length + columns
            total = tl.load(place, in_row) + tl.load(updates + position * length + columns, in_row)
            tl.debug_barrier()
            tl.store(place, total, in_row)
            waiting = tl.where(waiting == position, count, waiting)
            position = tl.min(waiting)
