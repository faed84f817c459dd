"""Loads and stores through strides, ragged offsets and page tables. No value in a tensor can lead outside it."""

import triton
import triton.language as tl

PAGES_AT_ONCE = tl.constexpr(256)


@triton.jit
def scalar(P, X: tl.constexpr, dtype: tl.constexpr = tl.float32):
    """A tensor of one element, which is 1 where it is absent."""
    if X is None:
        return tl.full((), 1, dtype)
    elif X.pointer is None:
        return tl.full((), X.baked, dtype)
    else:
        return tl.load(P[X.pointer]).to(dtype)


@triton.jit
def _steps(index, stride: tl.constexpr, X: tl.constexpr):
    return tl.cast(index, tl.int64 if X.wide else tl.int32) * stride


@triton.jit
def _entry(P, X: tl.constexpr, b, row):
    """Of a tensor of lengths, offsets or pages."""
    if X.pointer is None:
        return tl.zeros_like(tl.cast(row, tl.int32)) + X.baked
    else:
        return tl.load(P[X.pointer] + _steps(b, X.batch, X) + _steps(row, X.row, X))


@triton.jit
def _ragged_batch(P, X: tl.constexpr, b):
    """Where a batch starts, the elements that it has, and whether its offsets are sound. If not, it has none."""
    first, last = _entry(P, X.offsets, b, 0).to(tl.int64), _entry(P, X.offsets, b + 1, 0).to(tl.int64)
    start, size = first * X.multiplier, (last - first) * X.multiplier
    sound = (first >= 0) & (last >= first) & (last <= 2**62 // X.multiplier)
    sound &= (size == 0) | (start + tl.minimum(size, X.batch_span) <= X.span)
    return start, tl.where(sound, last - first, 0) * X.multiplier, sound


@triton.jit
def _locate(P, X: tl.constexpr, b, h, first, i, j, mask):
    """Element (b, h, first + i, j). With `first` apart, a loop over rows changes only one scalar."""
    if X.pages is not None:
        page = _entry(P, X.pages, b, tl.minimum((first + i) // X.rows, X.pages.rows - 1))
        start = _steps(tl.minimum(tl.maximum(page, 0), X.batches - 1), X.batch, X)
        return P[X.pointer] + start + _steps(h, X.head, X) + _steps((first + i) % X.rows, X.row, X) + _steps(
            j, X.column, X
        ), mask
    else:
        outer = _steps(h, X.head, X) + _steps(first, X.row, X)
        inner = _steps(i, X.row, X) + _steps(j, X.column, X)
        if X.offsets is not None:
            start, size, _ = _ragged_batch(P, X, b)
            return P[X.pointer] + start + outer + inner, mask & (outer + inner < size)
        else:
            return P[X.pointer] + _steps(b, X.batch, X) + outer + inner, mask


@triton.jit
def load(P, X: tl.constexpr, b, h, i, j, mask, first=0):
    """Zero where `mask` is false, and where a ragged tensor has no such element."""
    if X.pointer is None:
        return tl.where(mask, tl.full((i + j).shape, X.baked, tl.float32), 0.0)
    else:
        pointers, exists = _locate(P, X, b, h, first, i, j, mask)
        return tl.load(pointers, exists, 0.0)


@triton.jit
def store(P, X: tl.constexpr, b, h, i, j, values, mask):
    if X is not None:
        pointers, exists = _locate(P, X, b, h, 0, i, j, mask)
        tl.store(pointers, narrow(values, pointers.dtype.element_ty), exists)


@triton.jit
def narrow(values, dtype: tl.constexpr):
    """An 8-bit float saturates, which not every target's conversion does by itself."""
    if dtype.is_fp8():
        largest: tl.constexpr = 448.0 if dtype.is_fp8e4nv() else 240.0 if dtype.is_fp8e4b8() else 57344.0
        values = tl.where(values > largest, largest, tl.where(values < -largest, -largest, values))
    return _to_fnuz(values, dtype) if dtype.is_fp8e4b8() or dtype.is_fp8e5b16() else values.to(dtype)


@triton.jit
def _to_fnuz(values, dtype: tl.constexpr):
    """To nearest even. Triton's own conversion exists for AMD alone, so only an AMD GPU could test it."""
    lowest: tl.constexpr = 1 - dtype.exponent_bias
    exponent = tl.maximum((tl.abs(values).to(tl.int32, bitcast=True) >> 23) - 127, lowest)
    per_step = ((127 + dtype.fp_mantissa_width - exponent) << 23).to(tl.float32, bitcast=True)
    steps = (tl.abs(values) * per_step + 2.0**23).to(tl.int32, bitcast=True) & 0xFF  # the sum has no fraction
    code = ((exponent - lowest) << dtype.fp_mantissa_width) + steps
    code = tl.where(values != values, 0x80, tl.where((values < 0) & (code != 0), code | 0x80, code))
    return code.to(tl.uint8).to(dtype, bitcast=True)


@triton.jit
def as_operand(values, C: tl.constexpr):
    return values.to(tl.dtype(C.operand_type))


@triton.jit
def _columns(X: tl.constexpr, mask):
    j = tl.arange(0, X.padded_columns)[None, :]
    if X.columns < X.padded_columns:
        mask = mask & (j < X.columns)
    return j, mask


@triton.jit
def load_rows(P, X: tl.constexpr, b, h, i, mask, first=0):
    """Whole rows. `i` and `mask` are vectors, and `h` is one too, or a scalar."""
    j, inside = _columns(X, mask[:, None])
    return load(P, X, b, h[:, None] if len(h.shape) else h, i[:, None], j, inside, first)


@triton.jit
def store_rows(P, X: tl.constexpr, b, h, i, values, mask):
    j, inside = _columns(X, mask[:, None])
    store(P, X, b, h[:, None] if len(h.shape) else h, i[:, None], j, values, inside)


@triton.jit
def open_rows(P, X: tl.constexpr, b, h, length, count: tl.constexpr, T: tl.constexpr):
    """What `next_rows` reads from: a descriptor for the copy engine, where the tiling uses that."""
    if T.tma:
        base = P[X.pointer] + _steps(b, X.batch, X) + _steps(h, X.head, X)
        return tl.make_tensor_descriptor(
            base, [tl.maximum(length, 1), X.columns], [X.row, 1], [count, X.padded_columns]
        )
    else:
        return h


@triton.jit
def next_rows(P, X: tl.constexpr, C: tl.constexpr, T: tl.constexpr, source, b, first, length, count: tl.constexpr):
    """`count` rows as an operand of a product, with zeros past the sequence's end."""
    if T.tma:
        rows = source.load([first, 0])
    else:
        i = tl.arange(0, count)
        whole: tl.constexpr = not C.varies and X.rows % count == 0
        rows = load_rows(P, X, b, source, i, tl.full((count,), True, tl.int1) if whole else first + i < length, first)
    return as_operand(rows, C)


@triton.jit
def sequence_length(P, X: tl.constexpr, LENGTHS: tl.constexpr, b, most: tl.constexpr):
    if LENGTHS is not None:
        return tl.minimum(tl.maximum(_entry(P, LENGTHS, b, 0), 0), most)
    elif X.offsets is not None:
        size = _ragged_batch(P, X, b)[1]
        rows = tl.cdiv(size, X.row) if X.row else tl.where(size > 0, most, 0)
        return tl.minimum(rows, most).to(tl.int32)
    else:
        return tl.full((), most, tl.int32)


@triton.jit
def _check_length(P, X: tl.constexpr, b, most: tl.constexpr):
    if X is not None:
        length = _entry(P, X, b, 0)
        tl.store(P[X.check], 1, (length < 0) | (length > most))


@triton.jit
def _check_addressing(P, X: tl.constexpr, b, length):
    if X is not None:
        if X.offsets is not None:
            tl.store(P[X.offsets.check], 1, ~_ragged_batch(P, X, b)[2])
        if X.pages is not None:
            used = tl.cdiv(length, X.rows)
            for first in range(0, used, PAGES_AT_ONCE):
                pages = _entry(P, X.pages, b, tl.minimum(first + tl.arange(0, PAGES_AT_ONCE), used - 1))
                tl.store(P[X.pages.check], 1, (tl.min(pages) < 0) | (tl.max(pages) >= X.batches))


@triton.jit
def check_indices(P, C: tl.constexpr, b, key_count):
    """Report the values of one batch that the other functions have only clamped."""
    _check_length(P, C.seq_len_q, b, C.queries)
    _check_length(P, C.seq_len_kv, b, C.keys)
    _check_addressing(P, C.q, b, 0)
    _check_addressing(P, C.k, b, key_count)
    _check_addressing(P, C.v, b, key_count)
    _check_addressing(P, C.o, b, 0)
    _check_addressing(P, C.stats, b, 0)
    _check_addressing(P, C.do, b, 0)
    _check_addressing(P, C.dq, b, 0)
    _check_addressing(P, C.dk, b, 0)
    _check_addressing(P, C.dv, b, 0)
