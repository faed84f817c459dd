"""Sums of rows that have been sorted by their destination."""

import triton
import triton.language as tl

IN_FLIGHT = tl.constexpr(4)


@triton.jit
def _add_rows(total, table, keys, first, last, columns, count: tl.constexpr, length: tl.constexpr):
    """Adds the rows that `keys` name from `first` to `last`, or with no keys the rows at those positions."""
    for turn in range(0, tl.max(last - first), IN_FLIGHT):
        for ahead in tl.static_range(IN_FLIGHT):
            row = first + turn + ahead
            exists = row < last
            if keys is not None:
                row = tl.load(keys + row, exists, 0) % count
            total += tl.load(table + row.to(tl.int64) * length + columns, exists & (columns < length), 0).to(
                total.dtype
            )
    return total


@triton.jit
def segment_sums(
    sums,
    updates,
    keys,
    starts,
    chunk_sums,
    count: tl.constexpr,
    extent: tl.constexpr,
    length: tl.constexpr,
    chunk: tl.constexpr,
    tile: tl.constexpr,
):
    """`sums` is [extent, length] and `updates` [count, length].

    Row r's updates are `keys[starts[r] : starts[r + 1]] % count`. Where `chunk` aligned keys all belong to one row,
    `chunk_sums` holds their sum, so that a row with many updates does not hold up the rest.
    """
    strips: tl.constexpr = (length + tile[1] - 1) // tile[1]
    program = tl.program_id(0).to(tl.int64)
    rows = program // strips * tile[0] + tl.arange(0, tile[0])[:, None]
    columns = program % strips * tile[1] + tl.arange(0, tile[1])[None, :]
    first, last = tl.load(starts + rows, rows < extent, 0), tl.load(starts + rows + 1, rows < extent, 0)
    first_chunk, last_chunk = tl.cdiv(first, chunk), last // chunk
    has_chunks = first_chunk < last_chunk
    head, tail = tl.where(has_chunks, first_chunk * chunk, last), tl.where(has_chunks, last_chunk * chunk, last)
    total = tl.zeros(tile, chunk_sums.dtype.element_ty)
    total = _add_rows(total, updates, keys, first, head, columns, count, length)
    total = _add_rows(total, chunk_sums, None, first_chunk, last_chunk, columns, count, length)
    total = _add_rows(total, updates, keys, tail, last, columns, count, length)
    tl.store(sums + rows * length + columns, total.to(sums.dtype.element_ty), (rows < extent) & (columns < length))
