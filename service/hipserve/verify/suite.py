"""Small graphs that cover every node type and the main features. Odd extents leave every tile partly filled."""

from collections.abc import Callable, Iterable
from typing import Any

from hipserve.graph import Graph, PointwiseMode, ReductionMode, ResampleMode, Tensor
from hipserve.graph.ops.pointwise import ARITY
from hipserve.graph.tensor import packed

Outputs = Iterable[Tensor | None]
RECIPES: dict[str, tuple[Callable[[Graph], Outputs], str]] = {}


def suite() -> dict[str, Graph]:
    graphs = {}
    for name, (build, data_type) in RECIPES.items():
        graph = graphs[name] = Graph(name, io_data_type=data_type, compute_data_type="float32")
        for output in filter(None, build(graph)):
            output.set_output()
        graph.validate()
    return graphs


def recipe(*data_types: str) -> Callable[[Callable[[Graph], Outputs]], None]:
    def register(build: Callable[[Graph], Outputs]) -> None:
        RECIPES.update({f"{build.__name__}_{data_type}": (build, data_type) for data_type in data_types})

    return register


def given(g: Graph, *dims: int, data_type: str | None = None, order: tuple[int, ...] = (), **options: Any) -> Tensor:
    return g.tensor(dim=dims, stride=packed(dims, order) if order else None, data_type=data_type, **options)


def image(g: Graph, *dims: int) -> Tensor:
    """With its channels last."""
    return given(g, *dims, order=(0, *range(2, len(dims)), 1))


@recipe("float32")
def relu(g: Graph) -> Outputs:
    return [g.relu(given(g, 2, 3, 17, 19))]


@recipe("float32", "bfloat16")
def pointwise(g: Graph) -> Outputs:
    x, y, mask = given(g, 3, 37), given(g, 37), given(g, 3, 1, data_type="boolean")
    for mode in filter(None, PointwiseMode):
        yield g.pointwise(mode, *(x, y, mask)[: ARITY[mode]], axis=1 if mode is PointwiseMode.GEN_INDEX else None)
    yield g.relu(y, relu_lower_clip=-0.5, relu_upper_clip=1, relu_lower_clip_slope=0.125)


@recipe("int32")
def integers(g: Graph) -> Outputs:
    x, y = given(g, 5, 33), given(g, 5, 33)
    return [g.div(g.mul(x, 100_000_007), y), g.cmp_lt(x, y), g.reduction(x, "add", axes=[1])]


@recipe("float32", "float16")
def reductions(g: Graph) -> Outputs:
    return [g.reduction(given(g, 3, 5, 7), mode, axes=[[2], [0, 2], [1]][mode % 3]) for mode in ReductionMode if mode]


@recipe("float32")
def convolution(g: Graph) -> Outputs:
    return [g.conv_fprop(given(g, 2, 3, 9, 11), given(g, 5, 3, 3, 3), padding=1)]


@recipe("float32", "float16")
def convolution_bias_relu(g: Graph) -> Outputs:
    y = g.conv_fprop(image(g, 2, 16, 9, 11), image(g, 24, 16, 3, 3), padding=1, stride=2)
    return [g.relu(g.add(y, given(g, 1, 24, 1, 1)))]


@recipe("float32", "bfloat16")
def convolution_gradients(g: Graph) -> Outputs:
    x, w, dy = image(g, 2, 6, 9, 8), image(g, 4, 3, 3, 2), image(g, 2, 4, 4, 8)
    window = {"pre_padding": (1, 0), "post_padding": (0, 2), "stride": (2, 1), "dilation": (1, 2)}
    return [g.conv_dgrad(dy, w, x.dims, **window), g.conv_wgrad(dy, x, w.dims, **window)]


@recipe("float32")
def convolution_1d_3d(g: Graph) -> Outputs:
    yield g.conv_fprop(given(g, 2, 4, 19), given(g, 4, 1, 5), conv_mode="convolution")
    yield g.conv_fprop(given(g, 1, 2, 4, 5, 6), given(g, 3, 2, 2, 3, 3), padding=1)


@recipe("float32", "float16", "bfloat16")
def matmul_bias_gelu(g: Graph) -> Outputs:
    product = g.matmul(given(g, 4, 33, 40), given(g, 2, 40, 19, order=(0, 2, 1)))
    return [g.gelu_approx_tanh(g.add(product, given(g, 19)))]


@recipe("float32", "bfloat16")
def mixture_of_experts(g: Graph) -> Outputs:
    token, weight, starts = given(g, 1, 22, 24), given(g, 3, 24, 17), given(g, 3, 1, 1, data_type="int32")
    sources, targets, ks = (given(g, 1, 22, 1, data_type="int32") for _ in range(3))
    yield g.moe_grouped_matmul(token, weight, starts)
    yield g.moe_grouped_matmul(token, weight, starts, mode="gather", token_index=sources)
    yield g.moe_grouped_matmul(token, weight, starts, mode="scatter", token_index=targets, token_ks=ks, top_k=2)
    yield g.moe_grouped_matmul_bwd(given(g, 1, 22, 17), token, starts)


@recipe("float32", "float16")
def batchnorm(g: Graph) -> Outputs:
    x, dy = image(g, 3, 5, 7, 6), image(g, 3, 5, 7, 6)
    scale, bias, mean, variance = (given(g, 1, 5, 1, 1, data_type="float32") for _ in range(4))
    yield g.batchnorm_inference(x, mean, variance, scale, bias)
    yield g.batchnorm_inference_variance_ext(x, mean, variance, scale, bias)
    trained = g.batchnorm(x, scale, bias, prev_running_mean=mean, prev_running_variance=variance, momentum=0.1)
    yield from (*trained, *g.batchnorm_backward(dy, x, scale, mean=trained[1], inv_variance=trained[2]))


@recipe("float32", "bfloat16")
def layernorm(g: Graph) -> Outputs:
    x, dy, scale, bias = given(g, 3, 5, 70), given(g, 3, 5, 70), given(g, 70), given(g, 70)
    y, mean, inverse = g.layernorm(x, scale, bias, g.tensor(data_type="float32", is_pass_by_value=True), training=True)
    return [y, mean, inverse, *g.layernorm_backward(dy, x, scale, mean=mean, inv_variance=inverse)]


@recipe("float32", "bfloat16")
def rmsnorm(g: Graph) -> Outputs:
    x, dy, scale = given(g, 7, 3, 22), given(g, 7, 3, 22), given(g, 1, 3, 22)
    y, inverse = g.rmsnorm(x, scale, training=True)
    assert inverse
    return [y, inverse, *g.rmsnorm_backward(dy, x, scale, inverse, dbias=True)]


@recipe("float32", "float16")
def pooling(g: Graph) -> Outputs:
    x = image(g, 2, 3, 4, 7, 6)
    for mode in filter(None, ResampleMode):
        y, index = g.resample_fwd(x, mode, 3, generate_index=mode is ResampleMode.MAXPOOL, stride=2, padding=1)
        yield from (y, index, g.resample_bwd(given(g, *y.dims), mode, 3, x.dims, index=index, stride=2, padding=1))


@recipe("float32", "float16", "bfloat16")
def attention(g: Graph) -> Outputs:
    q, k, v, do = given(g, 2, 4, 35, 32), given(g, 2, 2, 35, 32), given(g, 2, 2, 35, 32), given(g, 2, 4, 35, 32)
    o, stats = g.sdpa(q, k, v, generate_stats=True, causal_mask=True)
    assert stats
    return [o, stats, *g.sdpa_backward(q, k, v, o, do, stats, causal_mask=True)]


@recipe("float16")
def attention_bias_window_dropout(g: Graph) -> Outputs:
    q, k, v, do = given(g, 1, 2, 20, 16), given(g, 1, 2, 45, 16), given(g, 1, 2, 45, 24), given(g, 1, 2, 20, 24)
    seed, offset = given(g, 1, data_type="int64"), given(g, 1, data_type="int64")
    fields: dict[str, Any] = {"attn_mask": given(g, 20, 45), "left_bound": 9, "causal_mask_bottom_right": True}
    fields |= {"dropout_probability": 0.25, "seed": seed, "offset": offset}
    (o, stats), dbias = g.sdpa(q, k, v, generate_stats=True, **fields), g.virtual()
    assert stats
    return [o, *g.sdpa_backward(q, k, v, o, do, stats, dbias=dbias, **fields), dbias]


@recipe("bfloat16")
def attention_paged(g: Graph) -> Outputs:
    q, k, v = given(g, 2, 4, 3, 32), given(g, 7, 1, 16, 32), given(g, 7, 1, 16, 32)
    pages, queries, keys = (given(g, 2, 1, extent, 1, data_type="int32") for extent in (3, 1, 1))
    return g.sdpa(q, k, v, page_table_k=pages, page_table_v=pages, seq_len_q=queries, seq_len_kv=keys)


@recipe("float16")
def attention_ragged(g: Graph) -> Outputs:
    offsets = given(g, 4, 1, 1, 1, data_type="int32")
    q, k, v = (given(g, 3, 2, 21, 16, order=(0, 2, 1, 3), ragged_offset=offsets) for _ in range(3))
    return [g.sdpa(q, k, v, causal_mask=True, alibi_mask=True)[0].set_ragged_offset(offsets)]


@recipe("float32")
def block_scale(g: Graph) -> Outputs:
    for data_type in ("fp8_e4m3", "fp6_e2m3", "fp4_e2m1"):
        y, scale = g.block_scale_quantize(given(g, 6, 72), 32)
        yield from (y.set_data_type(data_type), scale, g.block_scale_dequantize(y, scale, 32))


@recipe("float32", "bfloat16")
def views_and_indices(g: Graph) -> Outputs:
    table, index = given(g, 11, 20), given(g, 3, 7, data_type="int64")
    yield g.concat([g.view(table, (20, 11), (1, 20)), given(g, 20, 3)], axis=1)
    yield g.gather(table, index)
    yield g.scatter_add(given(g, 3, 7, 20), index, dim=table.dims)
    yield g.random(given(g, 1, data_type="int64"), (9, 31), stream=3)
