"""Scaled dot-product attention and its gradients."""

from math import isfinite, sqrt
from typing import NamedTuple

from hipserve.errors import InvalidGraph
from hipserve.graph.data_type import DataType
from hipserve.graph.enums import AttentionImplementation, DiagonalAlignment
from hipserve.graph.node import Node, Output
from hipserve.graph.tensor import Dims, Tensor

MASK_TILE = 128  # the queries, and the keys, that one bit of a block mask covers


class Band(NamedTuple):
    """How many keys a query sees on each side of its diagonal. None is all of them."""

    left: int | None
    right: int | None
    bottom_right: bool


class Attention(Node):
    """What both directions share."""

    q: Tensor
    k: Tensor
    v: Tensor
    attn_mask: Tensor | None = None
    scale: Tensor | None = None
    seq_len_q: Tensor | None = None
    seq_len_kv: Tensor | None = None
    seed: Tensor | None = None
    offset: Tensor | None = None
    dropout_mask: Tensor | None = None
    dropout_scale: Tensor | None = None
    alibi_mask: bool = False
    padding_mask: bool = False
    causal_mask: bool = False
    causal_mask_bottom_right: bool = False
    dropout_probability: float | None = None
    attn_scale_value: float | None = None
    left_bound: int | None = None
    right_bound: int | None = None
    diagonal_alignment: DiagonalAlignment = DiagonalAlignment.TOP_LEFT

    @property
    def key_length(self) -> int:
        return self.k.dims[2]

    @property
    def score_dims(self) -> Dims:
        return (*self.q.dims[:3], self.key_length)

    @property
    def scale_value(self) -> float:
        """The scale where there is no `scale` tensor."""
        return 1 / sqrt(self.q.dims[3]) if self.attn_scale_value is None else self.attn_scale_value

    @property
    def band(self) -> Band:
        # A bound that hides no key is open, which also keeps it within a kernel's integers.
        hiding = range(self.q.dims[2] + self.key_length)
        left, right = (n if n is not None and n in hiding else None for n in (self.left_bound, self.right_bound))
        causal = self.causal_mask or self.causal_mask_bottom_right
        bottom_right = self.causal_mask_bottom_right or self.diagonal_alignment is DiagonalAlignment.BOTTOM_RIGHT
        return Band(left, 0 if causal else right, bottom_right)

    @property
    def row_dims(self) -> tuple[Dims, Dims]:
        """The two spellings of one number for each query."""
        return (*self.q.dims[:3], 1), self.q.dims[:3]

    def result_dims(self, k_pages: Tensor | None = None, v_pages: Tensor | None = None) -> Dims:
        for tensor in (self.q, self.k, self.v):
            self.has_rank(tensor, 4, 4)
        batch, heads, queries, depth = self.q.dims
        for lengths in (self.seq_len_q, self.seq_len_kv):
            if lengths and (lengths.size != batch or lengths.dims[:1] != (batch,)):
                raise self.wrong_dims(lengths, f"it needs [{batch}, 1, 1, 1], one length for each batch of {self.q}")
        for pages in (k_pages, v_pages):
            if pages and (len(pages.dims) != 4 or pages.dims != (batch, 1, pages.dims[2], 1)):
                raise self.wrong_dims(pages, f"it needs [{batch}, 1, pages, 1]")
        for tensor, pages, width in ((self.k, k_pages, depth), (self.v, v_pages, self.v.dims[3])):
            blocks, shared, length, _ = tensor.dims
            if heads % shared:
                raise self.wrong_dims(tensor, f"its heads must divide the {heads} of {self.q}")
            self.has_dims(tensor, (blocks, shared, length, width) if pages else (batch, shared, self.key_length, width))
            if pages and pages.dims[2] * length < self.key_length:
                raise self.wrong_dims(pages, f"it needs enough pages of {length} for {self.key_length} keys")
        self.broadcasts(self.attn_mask, self.score_dims)
        self.broadcasts(self.dropout_mask, self.score_dims)
        return (batch, heads, queries, self.v.dims[3])

    def check(self) -> None:
        self.are_floats(self.q, self.k, self.v, self.attn_mask)
        self.are_scalars(self.scale, self.seed, self.offset, self.dropout_scale)
        if self.scale:
            self.excludes("a scale tensor", "attn_scale_value")
        if not isfinite(self.scale_value):
            raise InvalidGraph(f"attn_scale_value is {self.attn_scale_value}; it must be finite")
        self._check_masks()
        self._check_dropout()

    def _check_masks(self) -> None:
        self.together("seq_len_q", "seq_len_kv")
        self.has_type(self.seq_len_q, DataType.INT32)
        self.has_type(self.seq_len_kv, DataType.INT32)
        if self.padding_mask:
            self.needs("padding_mask", "seq_len_q")
        self.in_range("left_bound", -1, 2**63 - 1)
        self.in_range("right_bound", -1, 2**63 - 1)
        if self.causal_mask and self.causal_mask_bottom_right:
            raise InvalidGraph("causal_mask and causal_mask_bottom_right are both set; set one")
        if self.alibi_mask and self.band[1:] != (0, False):
            raise InvalidGraph("alibi_mask needs top-left causal masking; set causal_mask")

    def _check_dropout(self) -> None:
        self.together("dropout_mask", "dropout_scale")
        self.has_type(self.seed, DataType.INT64, DataType.INT32)
        self.has_type(self.offset, DataType.INT64, DataType.INT32)
        if self.dropout_probability:
            if not 0 < self.dropout_probability < 1:
                raise InvalidGraph(f"dropout_probability is {self.dropout_probability}; it must be in [0, 1)")
            self.needs("dropout_probability", "seed", "offset")
            self.excludes("dropout_probability", "dropout_mask")


class Sdpa(Attention, wire="SdpaAttributes"):
    """`softmax(scale * q k^T + attn_mask) v` on [B, H, S, D]. The heads of `k`, and of `v`, divide those of `q`.

    `seq_len_q` and `seq_len_kv` are INT32 [B, 1, 1, 1]. With a page table, INT32 [B, 1, pages, 1], `k` or `v` is
    [blocks, H, block size, D]. `block_mask` is UINT8 [B, H, ceil(Sq / 128), ceil(Skv / 1024)], and `sink_token`
    [1, H, 1, 1]. `stats`, `max` and `sum_exp` are [B, H, Sq, 1] or [B, H, Sq].
    """

    op = "sdpa"
    may_be_ragged = ("q", "k", "v", "o", "stats")

    o: Output
    page_table_k: Tensor | None = None
    page_table_v: Tensor | None = None
    block_mask: Tensor | None = None
    sink_token: Tensor | None = None
    descale_q: Tensor | None = None
    descale_k: Tensor | None = None
    descale_v: Tensor | None = None
    descale_s: Tensor | None = None
    scale_s: Tensor | None = None
    scale_o: Tensor | None = None
    stats: Output | None = None
    max: Output | None = None
    sum_exp: Output | None = None
    rng_dump: Output | None = None
    amax_s: Output | None = None
    amax_o: Output | None = None
    generate_stats: bool | None = None
    max_seq_len_kv: int | None = None
    mma_core_mode: DataType = DataType.UNSET
    implementation: AttentionImplementation = AttentionImplementation.AUTO

    @property
    def key_length(self) -> int:
        """The logical number of keys, paged or not."""
        if not self.page_table_k:
            return self.k.dims[2]
        if not self.page_table_v:
            return self.v.dims[2]
        capacity = min(self.page_table_k.dims[2] * self.k.dims[2], self.page_table_v.dims[2] * self.v.dims[2])
        return self.max_seq_len_kv or capacity

    def infer(self) -> None:
        self.in_range("max_seq_len_kv", 0)
        self.produces(self.o, self.result_dims(self.page_table_k, self.page_table_v), like=self.q)
        batch, heads, queries, keys = self.score_dims
        self.has_dims(self.sink_token, (1, heads, 1, 1))
        self.has_dims(self.block_mask, (batch, heads, -(-queries // MASK_TILE), -(-keys // (8 * MASK_TILE))))
        for row in (self.stats, self.max, self.sum_exp):
            self.produces(row, *self.row_dims, data_type=self.statistics_type)
        self.produces(self.rng_dump, self.score_dims, data_type=DataType.FLOAT)
        for amax in (self.amax_s, self.amax_o):
            self.suggests(amax, (1, 1, 1, 1), data_type=self.statistics_type)

    def check(self) -> None:
        super().check()
        factors = (self.descale_q, self.descale_k, self.descale_v, self.descale_s, self.scale_s, self.scale_o)
        self.are_scalars(*factors, self.amax_s, self.amax_o)
        self.are_floats(self.o, self.stats, self.max, self.sum_exp, self.sink_token, self.amax_s, self.amax_o)
        self.has_type(self.block_mask, DataType.UINT8)
        if self.generate_stats:
            self.needs("generate_stats", "stats")
        if not self.dropout_probability:
            self.excludes("no dropout_probability", "rng_dump")
        for container, pages in ((self.k, self.page_table_k), (self.v, self.page_table_v)):
            if pages:
                self.has_type(pages, DataType.INT32)
                self.needs("a page table", "seq_len_kv")
                if container.ragged_offset:
                    raise InvalidGraph(f"{self.role(container)} is both paged and ragged; choose one")
                if self.max_seq_len_kv and self.max_seq_len_kv != self.key_length:
                    raise InvalidGraph(f"max_seq_len_kv is {self.max_seq_len_kv}, but there are {self.key_length} keys")


class SdpaBackward(Attention, wire="SdpaBackwardAttributes"):
    """The gradients of `sdpa`, from its output and `stats`. `dbias` has the dims of `attn_mask`."""

    op = "sdpa_backward"
    may_be_ragged = ("q", "k", "v", "o", "do", "stats", "dq", "dk", "dv")

    o: Tensor
    do: Tensor
    stats: Tensor
    dq: Output
    dk: Output
    dv: Output
    dropout_scale_inv: Tensor | None = None
    dbias: Output | None = None

    def infer(self) -> None:
        dims = self.result_dims()
        self.has_dims(self.o, dims)
        self.has_dims(self.do, dims)
        self.has_dims(self.stats, *self.row_dims)
        if self.dbias:
            self.needs("dbias", "attn_mask")
        for gradient, tensor in ((self.dq, self.q), (self.dk, self.k), (self.dv, self.v), (self.dbias, self.attn_mask)):
            if tensor:
                self.produces(gradient, tensor.dims, like=tensor)

    def check(self) -> None:
        super().check()
        self.are_floats(self.o, self.do, self.stats, *self.outputs)
        self.are_scalars(self.dropout_scale_inv)
        if not self.dropout_mask and not self.dropout_probability:
            self.excludes("no dropout", "dropout_scale_inv")
