"""One small valid graph for each kind of node, with its optional fields in use."""

import json

from hipserve.graph import Graph

SAMPLES = {}


def sample(build):
    def make():
        graph = Graph(build.__name__)
        build(graph)
        read = {tensor for node in graph.nodes for tensor in node.inputs}
        for node in graph.nodes:
            for tensor in set(node.outputs) - read:
                tensor.set_output(True)
        return graph

    SAMPLES[build.__name__] = make
    return make


def document(name):
    """The sample's JSON, to edit."""
    return json.loads(SAMPLES[name]().to_json())


def tensors(graph, names, dim, data_type=None):
    return [graph.tensor(name, dim, data_type=data_type) for name in names.split()]


@sample
def conv(g):
    x = g.tensor("x", (2, 4, 8, 8), (256, 1, 32, 4), "half", uid=0)
    y = g.conv_fprop(x, g.tensor("w", (6, 2, 3, 3)), pre_padding=(1, 0), post_padding=(2, 1), stride=(2, 1), name="c")
    g.relu(g.add(y, g.tensor("bias", (6, 1, 1))), relu_lower_clip=0.0, relu_upper_clip=6.0).set_name("y")


@sample
def conv_gradients(g):
    x, w, dy = g.tensor("x", (2, 4, 9)), g.tensor("w", (6, 2, 3)), g.tensor("dy", (2, 6, 3))
    g.conv_dgrad(dy, w, x.dims, stride=2, dilation=2, conv_mode="convolution").set_name("dx")
    g.conv_wgrad(dy, x, w.dims, stride=2, dilation=2).set_name("dw")


@sample
def pointwise(g):
    x, rate = g.tensor("x", (3, 4), alignment=4), g.tensor("rate", is_pass_by_value=True)
    y = g.binary_select(g.swish(x, swish_beta=1.5), rate, g.cmp_gt(g.gen_index(x, axis=0), 1))
    g.softplus(g.elu(y, elu_alpha=0.5, compute_data_type="double"), softplus_beta=2.0)


@sample
def reduction(g):
    g.reduction(g.tensor("x", (2, 3, 4)), "max", axes=(0, -1), is_deterministic=True).set_name("y")


@sample
def matmul(g):
    g.matmul(g.tensor("a", (4, 2, 3)), g.tensor("b", (2, 3, 5))).set_name("c")


@sample
def moe(g):
    token, offsets = g.tensor("token", (1, 6, 4)), g.tensor("offsets", (2, 1, 1), data_type="int32")
    index, ks = tensors(g, "index ks", (1, 6, 1), "int32")
    weight = g.tensor("weight", (2, 4, 5))
    y = g.moe_grouped_matmul(token, weight, offsets, mode="scatter", token_index=index, token_ks=ks, top_k=2)
    g.moe_grouped_matmul_bwd(y, token, offsets)


@sample
def batchnorm(g):
    x = g.tensor("x", (2, 3, 4, 4))
    scale, bias, old_mean, old_variance = tensors(g, "scale bias old_mean old_variance", (1, 3, 1, 1))
    running = {"prev_running_mean": old_mean, "prev_running_variance": old_variance, "momentum": 0.125}
    y, mean, inv_variance, _, _ = g.batchnorm(x, scale, bias, g.scalar(0.25, name="epsilon"), **running)
    g.batchnorm_backward(y, x, scale, mean=mean, inv_variance=inv_variance)
    g.batchnorm_inference(x, mean, inv_variance, scale, bias)
    g.batchnorm_inference_variance_ext(x, old_mean, old_variance, scale, bias, 0.5)


@sample
def layernorm(g):
    x, (scale, bias) = g.tensor("x", (2, 3, 4)), tensors(g, "scale bias", (3, 4))
    y, mean, inv_variance = g.layernorm(x, scale, bias, 0.25, training=True)
    g.layernorm_backward(y, x, scale, mean=mean.set_name("mean"), inv_variance=inv_variance, epsilon=0.25)


@sample
def rmsnorm(g):
    x, (scale, bias) = g.tensor("x", (2, 3, 4)), tensors(g, "scale bias", (1, 1, 4))
    y, inv_rms = g.rmsnorm(x, scale, 0.25, training=True, bias=bias)
    g.rmsnorm_backward(y, x, scale, inv_rms.set_name("inv_rms"), dbias=True)


@sample
def attention(g):
    offsets = g.tensor("offsets", (3, 1, 1, 1), data_type="int64")
    q = g.tensor("q", (2, 4, 5, 8), (160, 8, 32, 1)).set_ragged_offset(offsets, 32)
    k, v = tensors(g, "k v", (2, 2, 7, 8))
    shared = {"attn_mask": g.tensor("mask", (5, 7)), "dropout_probability": 0.25, "seed": 3, "offset": 0}
    shared |= {"left_bound": 2, "right_bound": 0, "diagonal_alignment": "bottom_right", "attn_scale_value": 0.5}
    o, stats = g.sdpa(q, k, v, generate_stats=True, rng_dump=True, **shared)
    g.sdpa_backward(q, k, v, o, g.tensor("do", o.dims), stats.set_name("stats"), dbias=True, **shared)


@sample
def paged_attention(g):
    q, (k, v) = g.tensor("q", (2, 4, 5, 8)), tensors(g, "k v", (9, 2, 4, 8))
    fields = {name: g.tensor(name, (2, 1, 1, 1), data_type="int32") for name in ("seq_len_q", "seq_len_kv")}
    fields |= {name: g.tensor(name, (2, 1, 3, 1), data_type="int32") for name in ("page_table_k", "page_table_v")}
    fields |= dict.fromkeys(("scale", "descale_q", "descale_k", "descale_v", "descale_s", "scale_s"), 0.5)
    fields |= dict.fromkeys(("max", "sum_exp", "amax_s", "amax_o", "alibi_mask", "causal_mask"), True)
    fields |= {"block_mask": g.tensor("block_mask", (2, 4, 1, 1), data_type="uint8"), "max_seq_len_kv": 10}
    fields |= {"dropout_mask": g.tensor("keep", (2, 4, 5, 10)), "dropout_scale": 2.0, "mma_core_mode": "half"}
    g.sdpa(q, k, v, sink_token=g.tensor("sink", (1, 4, 1, 1)), padding_mask=True, scale_o=2.0, **fields)


@sample
def block_scale(g):
    y, scale = g.block_scale_quantize(g.tensor("x", (40, 3)), 32, axis=0, transpose=True)
    g.block_scale_dequantize(y.set_data_type("fp4_e2m1"), scale.set_name("scale"), (32, 1), is_negative_scale=True)


@sample
def resample(g):
    x = g.tensor("x", (1, 2, 4, 8, 8))
    y, index = g.resample_fwd(x, "maxpool", (1, 2, 2), generate_index=True, padding=(0, 1, 1))
    g.resample_bwd(y, "maxpool", (1, 2, 2), x.dims, index=index.set_name("index"), padding=(0, 1, 1))


@sample
def view(g):
    g.view(g.tensor("x", (4, 6)), (5, 4), strides=(1, 6), offset=1).set_name("y")


@sample
def indexing(g):
    x, index = g.tensor("x", (4, 6)), g.tensor("index", (2, 3), data_type="int64")
    taken = g.gather(g.concat([x, g.random(g.scalar(7, name="seed"), (4, 2), stream=1)], -1), index, 1)
    g.scatter_add(taken, index, 1, (4, 8)).set_name("y")


@sample
def foreign(g):
    for result in g.custom_op("plugin.op", [g.tensor("x", (2,))], outputs=2, data=b"\0\xff"):
        result.set_dim((3,))
