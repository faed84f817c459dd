"""Matrix products: batched, and grouped by expert."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy import ndarray

from hipserve_kernels import BadIndex
from hipserve_kernels.numpy.chunks import chunks, part, store
from hipserve_kernels.numpy.convert import convert
from hipserve_kernels.numpy.memory import check_offsets, check_range

TILE = 2048  # the side of the matrices that are converted at a time


def suits_blas(array: ndarray) -> bool:
    """Whether the rows, or else the columns, are contiguous and do not overlap."""
    (rows, columns), (down, across) = array.shape[-2:], array.strides[-2:]
    by_rows = (columns == 1 or across == array.itemsize) and (rows == 1 or down >= columns * array.itemsize)
    return by_rows or ((rows == 1 or down == array.itemsize) and (columns == 1 or across >= rows * array.itemsize))


def for_blas(array: ndarray, dtype: np.dtype) -> ndarray:
    array = convert(array, dtype)
    return array if suits_blas(array) else np.ascontiguousarray(array)


def product(a: ndarray, b: ndarray, c: ndarray, dtype: np.dtype) -> None:
    """`c = a @ b` for any types and strides."""
    if all(array.dtype == dtype and suits_blas(array) for array in (a, b, c)):
        np.matmul(a, b, out=c)
        return
    (m, n), k = c.shape[-2:], a.shape[-1]
    rows, columns, depth = ([cut for (cut,) in chunks([extent], TILE)] for extent in (m, n, k))
    largest = max(rows[0].stop * columns[0].stop, depth[0].stop * max(rows[0].stop, columns[0].stop))
    for batch in chunks(c.shape[:-2], TILE**2 // largest):
        for i in rows:
            for j in columns:
                terms = (
                    for_blas(part(a, (*batch, i, r)), dtype) @ for_blas(part(b, (*batch, r, j)), dtype) for r in depth
                )
                store(c[(*batch, i, j)], sum(terms, next(terms)))


def matmul(a: ndarray, b: ndarray, c: ndarray, dtype: np.dtype, **_: Any) -> None:
    if b.size == b.shape[-2] * b.shape[-1] and a.flags.c_contiguous and c.flags.c_contiguous:
        # One matrix for the whole batch: a single tall product is faster.
        return product(a.reshape(-1, a.shape[-1]), b.reshape(b.shape[-2:]), c.reshape(-1, c.shape[-1]), dtype)
    # Each batch axis becomes two, the smaller extent and its repeats, which NumPy can broadcast.
    shared = [min(pair) for pair in zip(a.shape[:-2], b.shape[:-2], strict=True)]
    a, b, c = (
        x.reshape(
            *(n for low, extent in zip(shared, x.shape, strict=False) for n in (low, extent // low)), *x.shape[-2:]
        )
        for x in (a, b, c)
    )
    product(a, b, c, dtype)


def groups(first_token_offset: ndarray, rows: int) -> Iterator[tuple[int, slice]]:
    """The groups that have rows."""
    starts = first_token_offset.ravel()
    check_offsets("first_token_offset", starts, rows)
    ends = np.append(starts[1:], np.int64(rows))
    for group in np.flatnonzero(ends > starts).tolist():
        yield group, slice(int(starts[group]), int(ends[group]))


def moe(
    token: ndarray,
    weight: ndarray,
    first_token_offset: ndarray,
    output: ndarray,
    mode: str,
    top_k: int,
    dtype: np.dtype,
    token_index: Any = None,
    token_ks: Any = None,
    **_: Any,
) -> None:
    token, output = token[0], output[0]
    routes = list(groups(first_token_offset, token_index.size if mode == "GATHER" else len(token)))
    routed = slice(routes[0][1].start, routes[-1][1].stop) if routes else slice(0)
    if mode == "GATHER":
        sources = token_index.ravel()
        check_range("token_index", sources[routed], 0, len(token) - 1)
    elif mode == "SCATTER":
        targets = destinations(token_index.ravel(), token_ks.ravel(), routed, top_k, len(output))
    store(output, 0)
    for group, rows in routes:
        result = (
            np.empty((rows.stop - rows.start, output.shape[1]), output.dtype) if mode == "SCATTER" else output[rows]
        )
        product(token[sources[rows] if mode == "GATHER" else rows], weight[group % len(weight)], result, dtype)
        if mode == "SCATTER":
            output[targets[rows]] = result


def destinations(token_index: ndarray, token_ks: ndarray, routed: slice, top_k: int, rows: int) -> ndarray:
    check_range("token_index", token_index[routed], 0, (rows - 1) // top_k)
    check_range("token_ks", token_ks[routed], 0, top_k - 1)
    targets = token_index.astype(np.int64) * top_k + token_ks
    check_range("token_index * top_k + token_ks", targets[routed], 0, rows - 1)
    for row in np.flatnonzero(np.bincount(targets[routed]) > 1)[:1]:
        raise BadIndex(f"token_index and token_ks send several tokens to row {row}; each row may take one")
    return targets


def moe_backward(
    doutput: ndarray, token: ndarray, first_token_offset: ndarray, dweight: ndarray, dtype: np.dtype, **_: Any
) -> None:
    check_range("the first element of first_token_offset", first_token_offset.ravel()[:1], 0, 0)
    routes = list(groups(first_token_offset, token.shape[1]))
    store(dweight, 0)
    for expert, rows in routes:
        product(token[0, rows].T, doutput[0, rows], dweight[expert], dtype)
