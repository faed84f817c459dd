"""The forward pass. A row's state is its peak score, and its total weight and weighted values relative to that."""

import triton
import triton.language as tl

from hipserve_kernels.triton.attention.memory import (
    as_operand,
    check_indices,
    load,
    load_rows,
    narrow,
    next_rows,
    open_rows,
    scalar,
    store,
    store_rows,
)
from hipserve_kernels.triton.attention.scores import (
    INFINITY,
    LOG2_E,
    batch_lengths,
    block_is_shown,
    draw,
    dropout,
    exponential,
    is_whole,
    keys_seen,
    product,
    query_tile,
    score,
)

TILES_AT_ONCE = tl.constexpr(1024)


@triton.jit
def _raise_peak(peak, other):
    """The new peak, what to subtract from scores (so that minus infinity stays itself), and the old state's factor."""
    highest = tl.maximum(peak, other)
    shift = tl.where(highest == -INFINITY, 0.0, highest)
    return highest, shift, tl.exp2((peak - shift) * LOG2_E)


@triton.jit
def _nan_max(a, b):
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _empty_state(C: tl.constexpr, T: tl.constexpr):
    zeros = tl.zeros((T.queries,), tl.float32)
    return tl.zeros((T.queries, C.v.padded_columns), tl.float32), zeros - INFINITY, zeros, zeros


@triton.jit
def forward(P, C: tl.constexpr, T: tl.constexpr):
    """A program takes a tile of queries through one split of the keys that they see."""
    tile, split = tl.program_id(0) // T.splits, tl.program_id(0) % T.splits
    b, head, first, last, h, i = query_tile(tile, C, T)
    lengths = batch_lengths(P, C, b)
    if C.varies and (head + first + split == 0):
        check_indices(P, C, b, lengths[1])
    last = tl.minimum(last, lengths[0] - 1)  # rows past the end are cleared once, not masked in each tile
    begin, end = keys_seen(C, lengths, first, last)
    begin = begin // T.keys * T.keys
    if T.splits > 1:
        share = tl.cdiv(tl.maximum(end - begin, 0), T.splits * T.keys) * T.keys
        begin += split * share
        end = tl.minimum(end, begin + share)

    q = as_operand(load_rows(P, C.q, b, h, i, i < lengths[0]), C)
    k_rows = open_rows(P, C.k, b, head // (C.heads // C.k.heads), lengths[1], T.keys, T)
    v_rows = open_rows(P, C.v, b, head // (C.heads // C.v.heads), lengths[1], T.keys, T)
    sums, peak, total, heaviest = _empty_state(C, T)
    for start in range(begin, end, T.keys):
        start = tl.multiple_of(start, T.keys)
        if block_is_shown(P, C, b, head, first, start):
            k = next_rows(P, C.k, C, T, k_rows, b, start, lengths[1], T.keys)
            whole = is_whole(C, lengths, first, last, start, T.keys)
            scores = score(P, C, q, k, b, h, i, start + tl.arange(0, T.keys), lengths, whole)
            highest = tl.max(scores, 1) * (1.0 if C.late_scale is None else C.late_scale)
            peak, shift, shrink = _raise_peak(peak, highest)
            weights = exponential(scores, shift[:, None], C)
            total = total * shrink + tl.sum(weights, 1)
            if C.drops:
                weights *= dropout(P, C, b, h, i, start, T.keys)
            if C.amax_s is not None:
                heaviest = _nan_max(heaviest * shrink, tl.reduce(weights, 1, _nan_max))
            if C.weight_type is not None:
                weights = narrow(weights * scalar(P, C.scale_s), tl.dtype(C.weight_type))
            v = next_rows(P, C.v, C, T, v_rows, b, start, lengths[1], T.keys)
            sums = product(weights, v, C, sums * shrink[:, None])

    if T.splits > 1:
        store_rows(P, C.split_sums, b * T.splits + split, h, i, sums, i < C.queries)
        store(P, C.split_rows, b * T.splits + split, h, i, 0, peak, i < C.queries)
        store(P, C.split_rows, b * T.splits + split, h, i, 1, total, i < C.queries)
    else:
        _finish(P, C, b, h, i, lengths, sums, peak, total, heaviest)


@triton.jit
def combine_splits(P, C: tl.constexpr, T: tl.constexpr):
    b, _, _, _, h, i = query_tile(tl.program_id(0), C, T)
    sums, peak, total, heaviest = _empty_state(C, T)
    for split in tl.range(b * T.splits, (b + 1) * T.splits, num_stages=T.stages):
        other = load(P, C.split_rows, split, h, i, 0, i < C.queries)
        peak, shift, shrink = _raise_peak(peak, other)
        weight = tl.exp2((other - shift) * LOG2_E)
        total = total * shrink + load(P, C.split_rows, split, h, i, 1, i < C.queries) * weight
        sums = sums * shrink[:, None] + load_rows(P, C.split_sums, split, h, i, i < C.queries) * weight[:, None]
    _finish(P, C, b, h, i, batch_lengths(P, C, b), sums, peak, total, heaviest)


@triton.jit
def _finish(P, C: tl.constexpr, b, h, i, lengths, sums, peak, total, heaviest):
    inside, exists = i < C.queries, i < lengths[0]
    if C.sink_token is not None:
        sink = load(P, C.sink_token, b, h, i, 0, inside).to(tl.float32)
        peak, shift, shrink = _raise_peak(peak, sink)
        total = total * shrink + tl.exp2((sink - shift) * LOG2_E)
        sums *= shrink[:, None]
        heaviest *= shrink
    total = tl.where(exists, total, 0.0)
    peak = tl.where(total > 0, peak, tl.where(total == 0, -INFINITY, total))  # a maximum drops NaN; a sum does not
    factor = scalar(P, C.descale_s) * scalar(P, C.descale_v)
    if C.weight_type is None:
        factor *= scalar(P, C.scale_s)
    out = tl.where(total[:, None] == 0, 0.0, sums * (factor / total)[:, None])
    store_rows(P, C.o, b, h, i, out * scalar(P, C.scale_o), inside)
    store(P, C.stats, b, h, i, 0, peak + tl.log(total), inside)
    store(P, C.max, b, h, i, 0, peak, inside)
    store(P, C.sum_exp, b, h, i, 0, total, inside)
    if C.tile_amax is not None:
        store(P, C.tile_amax, 0, 0, tl.program_id(0), 0, tl.reduce(tl.where(exists, heaviest, 0.0), 0, _nan_max), True)
        store(
            P, C.tile_amax, 0, 0, tl.program_id(0), 1, tl.reduce(tl.reduce(tl.abs(out), 1, _nan_max), 0, _nan_max), True
        )


@triton.jit
def combine_amax(P, C: tl.constexpr, T: tl.constexpr):
    """Program 0 gives amax_s, and program 1 amax_o."""
    column = tl.program_id(0)
    largest = tl.zeros((TILES_AT_ONCE,), tl.float32)
    for first in range(0, C.tile_amax.rows, TILES_AT_ONCE):
        tiles = first + tl.arange(0, TILES_AT_ONCE)
        largest = _nan_max(largest, load(P, C.tile_amax, 0, 0, tiles, column, tiles < C.tile_amax.rows))
    amax = tl.reduce(largest, 0, _nan_max)
    store(P, C.amax_s, 0, 0, 0, 0, amax, column == 0)
    store(P, C.amax_o, 0, 0, 0, 0, amax, column == 1)


@triton.jit
def dump_dropout(P, C: tl.constexpr, T: tl.constexpr):
    """The keep mask of every score, hidden or not."""
    b, _, _, _, h, i = query_tile(tl.program_id(0), C, T)
    for start in range(0, C.keys, T.keys):
        j = start + tl.arange(0, T.keys)[None, :]
        kept = draw(P, C, b, h, i, start, T.keys).to(tl.float32)
        store(P, C.rng_dump, b, h[:, None], i[:, None], j, kept, (i[:, None] < C.queries) & (j < C.keys))
