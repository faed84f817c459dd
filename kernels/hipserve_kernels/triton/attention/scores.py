"""What both passes share: which keys a query sees, their scores, and dropout.

`lengths` is a batch's number of queries, its number of keys, and the key on the diagonal of query 0.
A tile is [queries, keys], or [keys, queries] where TRANSPOSED is set.
"""

import triton
import triton.language as tl

from hipserve_kernels.triton.attention import problem
from hipserve_kernels.triton.attention.memory import as_operand, load, scalar, sequence_length

LOG2_E = tl.constexpr(1.4426950408889634)
INFINITY = tl.constexpr(float("inf"))
MASK_TILE = tl.constexpr(problem.MASK_TILE)


@triton.jit
def batch_lengths(P, C: tl.constexpr, b):
    queries = sequence_length(P, C.q, C.seq_len_q, b, C.queries)
    keys = sequence_length(P, C.k, C.seq_len_kv, b, C.keys)
    return queries, keys, keys - queries if C.bottom_right else tl.zeros_like(keys)


@triton.jit
def take_turn(program, tiles: tl.constexpr, T: tl.constexpr):
    """A program's head, counted through all batches, and its tile.

    A few heads go through their tiles together: few enough to stay in the cache, and the lightest tiles end the grid.
    """
    return program // (tiles * T.together) * T.together + program % T.together, program // T.together % tiles


@triton.jit
def query_tile(program, C: tl.constexpr, T: tl.constexpr):
    """The batch, the first head and the first query, then each row's head and query. Late queries come first."""
    tiles: tl.constexpr = (C.queries * T.pack + T.queries - 1) // T.queries
    unit, turn = take_turn(program, tiles, T)
    head, first_row = unit % (C.heads // T.pack) * T.pack, (tiles - 1 - turn) * T.queries
    rows = first_row + tl.arange(0, T.queries)
    last = (first_row + T.queries - 1) // T.pack
    return unit // (C.heads // T.pack), head, first_row // T.pack, last, head + rows % T.pack, rows // T.pack


@triton.jit
def keys_seen(C: tl.constexpr, lengths, first, last):
    """From the first key that query `first` sees to past the last that query `last` sees."""
    queries, keys, diagonal = lengths
    begin = tl.maximum(first + diagonal - C.left, 0) if C.left is not None else tl.zeros_like(first)
    end = tl.minimum(last + diagonal + C.right + 1, keys) if C.right is not None else keys
    return begin, tl.where(first < queries, end, 0)


@triton.jit
def queries_seeing(C: tl.constexpr, lengths, first, last):
    """The same from the side of the keys."""
    queries, keys, diagonal = lengths
    begin = tl.maximum(first - diagonal - C.right, 0) if C.right is not None else tl.zeros_like(first)
    end = tl.minimum(last - diagonal + C.left + 1, queries) if C.left is not None else queries
    return begin, tl.where(first < keys, end, 0)


@triton.jit
def is_whole(C: tl.constexpr, lengths, first_query, last_query, first_key, count: tl.constexpr):
    """Whether each of these queries sees each of `count` keys."""
    begin, end = keys_seen(C, lengths, last_query, first_query)
    return (begin <= first_key) & (first_key + count <= end)


@triton.jit
def block_is_shown(P, C: tl.constexpr, b, head, query, key):
    """No tile is larger than a block of the block mask, or spans heads where there is one."""
    if C.block_mask is None:
        return tl.full((), True, tl.int1)
    else:
        bits = load(P, C.block_mask, b, head, query // MASK_TILE, key // (8 * MASK_TILE), query < C.queries)
        return (bits.to(tl.int32) >> (key // MASK_TILE % 8)) & 1 == 1


@triton.jit
def product(a, b, C: tl.constexpr, sums=None):
    if C.precision == "float64":
        result = tl.dot(a.to(tl.float64), b.to(tl.float64), out_dtype=tl.float64).to(tl.float32)
        return result if sums is None else sums + result
    else:
        return tl.dot(as_operand(a, C), b, sums, input_precision=C.precision)


@triton.jit
def scale_of(P, C: tl.constexpr):
    return scalar(P, C.scale) * scalar(P, C.descale_q) * scalar(P, C.descale_k)


@triton.jit
def _spread(h, i, j, TRANSPOSED: tl.constexpr):
    query_axis: tl.constexpr = 0 if TRANSPOSED else 1
    return (
        tl.expand_dims(h, query_axis) if len(h.shape) else h,
        tl.expand_dims(i, query_axis),
        tl.expand_dims(j, 1 - query_axis),
    )


@triton.jit
def _load_tile(P, X: tl.constexpr, C: tl.constexpr, b, h, i, j):
    return load(P, X, b, h, i, j, (i < C.queries) & (j < C.keys)).to(tl.float32)


@triton.jit
def _alibi_slope(h, C: tl.constexpr):
    """A geometric series over a power of two of heads. The other heads take the steps between its terms."""
    return tl.exp2(tl.where(h < C.alibi_heads, h + 1.0, h - C.alibi_heads + 0.5) * (-8.0 / C.alibi_heads))


@triton.jit
def score(P, C: tl.constexpr, q, k, b, heads, queries, keys, lengths, whole, TRANSPOSED: tl.constexpr = False):
    """Minus infinity where a key is hidden. `C.late_scale`, if any, is still to be applied."""
    h, i, j = _spread(heads, queries, keys, TRANSPOSED)
    scores = product(k, tl.trans(q), C) if TRANSPOSED else product(q, tl.trans(k), C)
    if C.late_scale is None:
        scores *= scale_of(P, C)
    if C.attn_mask is not None:
        scores += _load_tile(P, C.attn_mask, C, b, h, i, j)
    if C.alibi_heads:
        scores += (j - i).to(tl.float32) * _alibi_slope(h, C)
    if ~whole:
        begin, end = keys_seen(C, lengths, i, i)
        scores = tl.where((j < end) & (j >= begin) if C.left is not None else j < end, scores, -INFINITY)
    return scores


@triton.jit
def exponential(scores, shift, C: tl.constexpr):
    """exp(score - shift), where `shift` is already scaled."""
    if C.late_scale is None:
        return tl.exp2((scores - shift) * LOG2_E)  # subtract first: a bias may be the lowest float
    else:
        return tl.exp2(scores * (C.late_scale * LOG2_E) - shift * LOG2_E)


@triton.jit
def draw(P, C: tl.constexpr, b, heads, queries, first_key, count: tl.constexpr):
    """Which weights random dropout keeps, as [queries, keys]. One Philox counter serves four keys."""
    offset = scalar(P, C.offset, tl.int64)
    h, i, fours = _spread(heads, queries, first_key // 4 + tl.arange(0, count // 4), False)
    zeros = tl.zeros((queries.shape[0], count // 4), tl.int32)
    key = scalar(P, C.seed, tl.int64) + (offset >> 32)
    w0, w1, w2, w3 = tl.philox(key, zeros + fours, zeros + i, zeros + b * C.heads + h, zeros + offset.to(tl.int32))
    words = tl.reshape(tl.join(tl.join(w0, w2), tl.join(w1, w3)), (queries.shape[0], count))
    return (words >> 8).to(tl.float32) * 2.0**-24 >= C.dropout_probability


@triton.jit
def dropout(P, C: tl.constexpr, b, heads, queries, first_key, count: tl.constexpr, TRANSPOSED: tl.constexpr = False):
    """The factor of each weight."""
    if C.dropout_mask is not None:
        h, i, j = _spread(heads, queries, first_key + tl.arange(0, count), TRANSPOSED)
        return _load_tile(P, C.dropout_mask, C, b, h, i, j) * scalar(P, C.dropout_scale)
    else:
        kept = draw(P, C, b, heads, queries, first_key, count)
        return tl.where(tl.trans(kept) if TRANSPOSED else kept, scalar(P, C.dropout_scale), 0.0)
