"""The backward pass. Each gradient's element has one program that sums it in a fixed order, so there are no atomics.

The price is that each kernel computes the weights again. `query_gradient` runs first, and leaves the row statistics.
"""

import triton
import triton.language as tl

from hipserve_kernels.triton.attention.memory import (
    as_operand,
    check_indices,
    load,
    load_rows,
    next_rows,
    open_rows,
    store,
    store_rows,
)
from hipserve_kernels.triton.attention.scores import (
    INFINITY,
    batch_lengths,
    block_is_shown,
    dropout,
    exponential,
    is_whole,
    keys_seen,
    product,
    queries_seeing,
    query_tile,
    scale_of,
    score,
    take_turn,
)


@triton.jit
def _gradients(
    P, C: tl.constexpr, q, k, v, do, log_total, delta, b, h, i, start, lengths, whole, TRANSPOSED: tl.constexpr
):
    """A tile's weights after dropout, and the gradient of its scores."""
    count: tl.constexpr = k.shape[0]
    query_axis: tl.constexpr = 0 if TRANSPOSED else 1
    d_weights = product(v, tl.trans(do), C) if TRANSPOSED else product(do, tl.trans(v), C)
    scores = score(P, C, q, k, b, h, i, start + tl.arange(0, count), lengths, whole, TRANSPOSED)
    weights = exponential(scores, tl.expand_dims(log_total, query_axis), C)
    dropped = weights
    if C.drops:
        kept = dropout(P, C, b, h, i, start, count, TRANSPOSED)
        dropped *= kept
        d_weights *= kept
    return dropped, weights * (d_weights - tl.expand_dims(delta, query_axis))


@triton.jit
def _operand(P, X: tl.constexpr, C: tl.constexpr, b, h, rows, length):
    return as_operand(load_rows(P, X, b, h // (C.heads // X.heads), rows, rows < length), C)


@triton.jit
def _row_statistics(P, C: tl.constexpr, T: tl.constexpr, b, h, first):
    i = tl.arange(0, T.queries)
    inside = tl.full((T.queries,), True, tl.int1) if C.queries % T.queries == 0 else first + i < C.queries
    return load(P, C.log_totals, b, h, i, 0, inside, first), load(P, C.deltas, b, h, i, 0, inside, first)


@triton.jit
def query_gradient(P, C: tl.constexpr, T: tl.constexpr):
    b, head, first, last, h, i = query_tile(tl.program_id(0), C, T)
    lengths = batch_lengths(P, C, b)
    if C.varies and (head + first == 0):
        check_indices(P, C, b, lengths[1])
    inside, exists = i < C.queries, i < lengths[0]
    q, do = _operand(P, C.q, C, b, h, i, lengths[0]), _operand(P, C.do, C, b, h, i, lengths[0])
    delta = tl.sum(do.to(tl.float32) * load_rows(P, C.o, b, h, i, exists).to(tl.float32), 1)
    log_total = load(P, C.stats, b, h, i, 0, exists).to(tl.float32)
    log_total = tl.where(log_total == -INFINITY, INFINITY, log_total)
    store(P, C.log_totals, b, h, i, 0, log_total, inside)
    store(P, C.deltas, b, h, i, 0, delta, inside)

    last = tl.minimum(last, lengths[0] - 1)
    begin, end = keys_seen(C, lengths, first, last)
    k_rows = open_rows(P, C.k, b, head // (C.heads // C.k.heads), lengths[1], T.keys, T)
    v_rows = open_rows(P, C.v, b, head // (C.heads // C.v.heads), lengths[1], T.keys, T)
    dq = tl.zeros((T.queries, C.q.padded_columns), tl.float32)
    for start in range(begin // T.keys * T.keys, end, T.keys):
        start = tl.multiple_of(start, T.keys)
        if block_is_shown(P, C, b, head, first, start):
            k = next_rows(P, C.k, C, T, k_rows, b, start, lengths[1], T.keys)
            v = next_rows(P, C.v, C, T, v_rows, b, start, lengths[1], T.keys)
            whole = is_whole(C, lengths, first, last, start, T.keys)
            d_scores = _gradients(P, C, q, k, v, do, log_total, delta, b, h, i, start, lengths, whole, False)[1]
            dq = product(d_scores, k, C, dq)
    store_rows(P, C.dq, b, h, i, tl.where(exists[:, None], dq * scale_of(P, C), 0.0), inside)


@triton.jit
def key_gradients(P, C: tl.constexpr, T: tl.constexpr):
    """dk and dv, or the one that is not None: a program takes a tile of keys through every query that sees it."""
    heads: tl.constexpr = C.k.heads if C.dk is not None else C.v.heads
    group: tl.constexpr = C.heads // heads
    unit, tile = take_turn(tl.program_id(0), (C.keys + T.keys - 1) // T.keys, T)
    b, head, start = unit // heads, unit % heads, tile * T.keys
    j = start + tl.arange(0, T.keys)
    lengths = batch_lengths(P, C, b)
    begin, end = queries_seeing(C, lengths, start, start + T.keys - 1)
    dk = tl.zeros((T.keys, C.k.padded_columns), tl.float32)
    dv = tl.zeros((T.keys, C.v.padded_columns), tl.float32)
    for member in range(group):
        h = head * group + member
        k, v = _operand(P, C.k, C, b, h, j, lengths[1]), _operand(P, C.v, C, b, h, j, lengths[1])
        q_rows = open_rows(P, C.q, b, h, lengths[0], T.queries, T)
        do_rows = open_rows(P, C.do, b, h, lengths[0], T.queries, T)
        for first in range(begin // T.queries * T.queries, end, T.queries):
            first = tl.multiple_of(first, T.queries)
            if block_is_shown(P, C, b, h, first, start):
                q = next_rows(P, C.q, C, T, q_rows, b, first, lengths[0], T.queries)
                do = next_rows(P, C.do, C, T, do_rows, b, first, lengths[0], T.queries)
                log_total, delta = _row_statistics(P, C, T, b, h, first)
                whole = is_whole(C, lengths, first, first + T.queries - 1, start, T.keys)
                i = first + tl.arange(0, T.queries)
                weights, d_scores = _gradients(
                    P, C, q, k, v, do, log_total, delta, b, h, i, start, lengths, whole, True
                )
                if C.dv is not None:
                    dv = product(weights, do, C, dv)
                if C.dk is not None:
                    dk = product(d_scores, q, C, dk)
    if C.dk is not None:
        store_rows(P, C.dk, b, head, j, dk * scale_of(P, C), j < C.keys)
    if C.dv is not None:
        store_rows(P, C.dv, b, head, j, dv, j < C.keys)


@triton.jit
def _share(position, own: tl.constexpr, extent: tl.constexpr, step: tl.constexpr):
    """Peel one axis off a position among the tiles of dbias. A tile sums all of an axis that it is broadcast along."""
    tiles: tl.constexpr = (own + step - 1) // step
    begin = position % tiles * step
    return position // tiles, begin, begin + (step if own == extent else extent)


@triton.jit
def bias_gradient(P, C: tl.constexpr, T: tl.constexpr):
    rest, first_key, key_end = _share(tl.program_id(0), C.dbias.columns, C.keys, T.keys)
    rest, first_query, query_end = _share(rest, C.dbias.rows, C.queries, T.queries)
    rest, first_head, head_end = _share(rest, C.dbias.heads, C.heads, 1)
    rest, first_batch, batch_end = _share(rest, C.dbias.batches, C.batches, 1)
    sums = tl.zeros((T.queries, T.keys), tl.float32)
    for b in range(first_batch, batch_end):
        lengths = batch_lengths(P, C, b)
        for h in range(first_head, head_end):
            for first in range(first_query, query_end, T.queries):
                i = first + tl.arange(0, T.queries)
                q, do = _operand(P, C.q, C, b, h, i, lengths[0]), _operand(P, C.do, C, b, h, i, lengths[0])
                log_total, delta = _row_statistics(P, C, T, b, h, first)
                begin, end = keys_seen(C, lengths, first, first + T.queries - 1)
                for start in range(tl.maximum(begin // T.keys * T.keys, first_key), tl.minimum(end, key_end), T.keys):
                    j = start + tl.arange(0, T.keys)
                    k, v = _operand(P, C.k, C, b, h, j, lengths[1]), _operand(P, C.v, C, b, h, j, lengths[1])
                    whole = is_whole(C, lengths, first, first + T.queries - 1, start, T.keys)
                    sums += _gradients(P, C, q, k, v, do, log_total, delta, b, h, i, start, lengths, whole, False)[1]
    if C.dbias.rows < C.queries:
        sums = tl.sum(sums, 0, keep_dims=True)
    if C.dbias.columns < C.keys:
        sums = tl.sum(sums, 1, keep_dims=True)
    rows = first_query + tl.arange(0, sums.shape[0])[:, None]
    columns = first_key + tl.arange(0, sums.shape[1])[None, :]
    store(P, C.dbias, first_batch, first_head, rows, columns, sums, (rows < C.dbias.rows) & (columns < C.dbias.columns))
