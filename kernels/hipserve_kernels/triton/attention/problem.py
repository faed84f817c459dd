"""The constants that specialise the attention kernels. Planning imports them, so this needs no Triton."""

from __future__ import annotations

from dataclasses import dataclass

MASK_TILE = 128  # the queries, and the keys, that one bit of a block mask covers


@dataclass(frozen=True)
class Place:
    """A tensor as [batch, head, row, column]."""

    pointer: int | None  # its position in P; None for a baked scalar
    baked: float | None = None
    batch: int = 0  # the four strides, 0 along an axis that is broadcast
    head: int = 0
    row: int = 0
    column: int = 0
    batches: int = 1  # the four extents
    heads: int = 1
    rows: int = 1
    columns: int = 1
    padded_columns: int = 16  # a power of two that the matrix cores take
    wide: bool = False  # its offsets need 64 bits
    tma: bool = False  # its rows are whole 16-byte vectors of the products' type
    check: int | None = None  # the position in P of the word that reports a bad value in this tensor
    pages: Place | None = None  # where it is paged: then its batches are blocks
    offsets: Place | None = None  # where it is ragged
    multiplier: int = 1
    span: int = 1  # the elements that its strides reach
    batch_span: int = 1


@dataclass(frozen=True)
class Problem:
    """Tensors have their names in the graph. One that is absent is None."""

    batches: int
    heads: int
    queries: int
    keys: int
    left: int | None
    right: int | None
    bottom_right: bool
    alibi_heads: int  # with ALiBi, the largest power of two of heads; else 0
    dropout_probability: float
    drops: bool
    varies: bool  # batches have lengths of their own
    # The scale, where it is positive and nothing is added to the scores: it then joins the exponent's multiply-add.
    late_scale: float | None
    operand_type: str  # of the products
    precision: str
    weight_type: str | None  # the 8-bit type that the weights are rounded to
    q: Place
    k: Place
    v: Place
    o: Place
    scale: Place
    dropout_scale: Place
    attn_mask: Place | None = None
    block_mask: Place | None = None
    seq_len_q: Place | None = None
    seq_len_kv: Place | None = None
    sink_token: Place | None = None
    dropout_mask: Place | None = None
    seed: Place | None = None
    offset: Place | None = None
    descale_q: Place | None = None
    descale_k: Place | None = None
    descale_v: Place | None = None
    descale_s: Place | None = None
    scale_s: Place | None = None
    scale_o: Place | None = None
    stats: Place | None = None
    max: Place | None = None
    sum_exp: Place | None = None
    rng_dump: Place | None = None
    amax_s: Place | None = None
    amax_o: Place | None = None
    do: Place | None = None
    dq: Place | None = None
    dk: Place | None = None
    dv: Place | None = None
    dbias: Place | None = None
    # Scratch memory.
    split_sums: Place | None = None  # for each split of the keys: the weighted values, not yet normalized
    split_rows: Place | None = None  # and the peak and the total, as two columns
    tile_amax: Place | None = None  # for each tile of queries: amax_s and amax_o, as two columns
    log_totals: Place | None = None  # stats, but infinity for a query that sees no key
    deltas: Place | None = None  # the sum of do * o along each row


@dataclass(frozen=True)
class Tiling:
    queries: int
    keys: int
    warps: int
    stages: int
    pack: int = 1  # the heads of one group that share a tile: its rows run over them first
    splits: int = 1  # of the keys, among programs
    together: int = 1  # the heads whose tiles take turns
    tma: bool = False  # Hopper's copy engine feeds the loop
