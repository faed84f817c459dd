"""What each node computes, written with PyTorch in float64. Backward nodes come from autograd."""

import itertools
import math

import ml_dtypes
import numpy as np
import torch
import torch.nn.functional as F

from hipserve.graph import DataType, Tensor
from tests.numpy import attention_oracle
from tests.numpy.scalars import convert, finite_values, philox


def oracle(graph, inputs):
    """The outputs of a graph of one node."""
    (node,) = graph.nodes

    def load(tensor):
        array = np.full(tensor.dims, tensor.value) if tensor.value is not None else inputs[graph.label(tensor)]
        return torch.from_numpy(np.array(array, np.float64 if tensor.data_type.is_float else np.int64))

    fields = {field.name: getattr(node, field.name) for field in node.input_fields}
    arrays = {name: load(t) if isinstance(t, Tensor) else [*map(load, t)] for name, t in fields.items() if t}
    if node.op.startswith("sdpa"):
        results = attention_oracle.attention(node, load, **arrays)
    else:
        results = ORACLES[type(node).__name__](node, **arrays)
    if not isinstance(results, dict):
        results = {node.output_fields[0].name: results}
    return {
        graph.label(tensor): convert(results[name].detach().numpy().reshape(tensor.dims), tensor.data_type)
        for name, tensor in node.tensors(node.output_fields)
    }


def pullback(function, dy, *primals):
    return torch.func.vjp(function, *primals)[1](dy)


def activation(node):
    low, slope = node.relu_lower_clip or 0, node.relu_lower_clip_slope or 0
    high = math.inf if node.relu_upper_clip is None else node.relu_upper_clip
    return {
        "RELU": lambda x: low + F.leaky_relu(torch.where(x > high, high, x) - low, slope),
        "ELU": lambda x: F.elu(x, node.elu_alpha or 1),
        "GELU": F.gelu,
        "GELU_APPROX_TANH": lambda x: F.gelu(x, approximate="tanh"),
        "SIGMOID": torch.sigmoid,
        "SOFTPLUS": lambda x: F.softplus(x, node.softplus_beta or 1, 20 if node.op.endswith("fwd") else 500),
        "SWISH": lambda x: F.silu(x * (node.swish_beta or 1)) / (node.swish_beta or 1),
        "TANH": torch.tanh,
    }[node.operation.name[:-4]]


def divide(x, y):
    if x.is_floating_point():
        return x / y
    return torch.where(y == 0, 0, torch.div(x, torch.where(y == 0, 1, y), rounding_mode="trunc"))


def pointwise(node, **arrays):
    xs, dims = [array.expand(node.out_0.dims) for array in arrays.values()], node.out_0.dims
    if node.op.startswith("relu") and not xs[0].is_floating_point():
        return xs[0] * (xs[-1] > 0)
    if node.op.endswith("_fwd"):
        return activation(node)(*xs)
    if node.op.endswith("_bwd"):
        return pullback(activation(node), xs[0], xs[1].clone())[0]
    special = {
        "add_square": lambda x, y: torch.addcmul(x, y, y),
        "binary_select": lambda x, y, mask: torch.where(mask.bool(), x, y),
        "cmp_neq": torch.ne,
        "div": divide,
        "gen_index": lambda x: torch.from_numpy(np.indices(dims)[node.axis]),
        "identity": lambda x: x,
        "max_op": torch.maximum,
        "min_op": torch.minimum,
    }
    return (special.get(node.op) or getattr(torch, node.op.removeprefix("cmp_")))(*xs)


def reduction(node, x):
    rows = x.movedim(node.axes, tuple(range(-len(node.axes), 0))).flatten(-len(node.axes))
    return {
        "ADD": lambda: rows.sum(-1),
        "MUL": lambda: rows.prod(-1),
        "MIN_OP": lambda: rows.amin(-1),
        "MAX_OP": lambda: rows.amax(-1),
        "AMAX": lambda: rows.abs().amax(-1),
        "AVG": lambda: divide(rows.sum(-1), torch.tensor(rows.shape[-1])),
        "NORM1": lambda: rows.abs().sum(-1),
        "NORM2": lambda: torch.linalg.vector_norm(rows.double(), dim=-1),
        "MUL_NO_ZEROS": lambda: rows.masked_fill(rows == 0, 1).prod(-1),
    }[node.mode.name]()


def batchnorm_inference(node, x, mean, scale, bias, inv_variance=None, variance=None, epsilon=None):
    variance = inv_variance**-2 if variance is None else variance + epsilon
    return torch.native_batch_norm(x, *(t.flatten() for t in (scale, bias, mean, variance)), False, 0, 0)[0]


def batchnorm(node, x, scale, bias, epsilon, momentum=0, **previous):
    running = [array.flatten() for array in previous.values()] or [None, None]
    results = torch.native_batch_norm(
        x, scale.flatten(), bias.flatten(), *running, True, float(momentum), epsilon.item()
    )
    names = ["y", "mean", "inv_variance", "next_running_mean", "next_running_variance"]
    return dict(zip(names, [*results, *running], strict=True))


def trailing(node, array):
    return array.reshape(node.x.dims[node.axes[0] :])


def layernorm(node, x, scale, bias, epsilon):
    scale, bias = trailing(node, scale), trailing(node, bias)
    results = torch.native_layer_norm(x, scale.shape, scale, bias, epsilon.item())
    return dict(zip(["y", "mean", "inv_variance"], results, strict=True))


def rmsnorm(node, x, scale, epsilon, bias=0):
    scale = trailing(node, scale)
    inv_rms = torch.rsqrt(x.square().mean(node.axes) + epsilon.item())
    return {"y": F.rms_norm(x, scale.shape, scale, epsilon.item()) + bias, "inv_rms": inv_rms}


def norm_backward(forward):
    def backward(node, dy, x, scale, epsilon=None, **saved):
        epsilon = torch.tensor(1e-5, dtype=x.dtype) if epsilon is None else epsilon
        primals = x, scale, torch.zeros_like(scale)
        results = pullback(lambda x, s, b: forward(node, x=x, scale=s, bias=b, epsilon=epsilon)["y"], dy, *primals)
        return dict(zip(["dx", "dscale", "dbias"], results, strict=True))

    return backward


def pad(node, x, value=0):
    sides = zip(reversed(node.pre_padding), reversed(node.post_padding), strict=True)
    return F.pad(x, [*itertools.chain(*sides)], value=value)


def convolution(node, x, w):
    w = w.flip(tuple(range(2, w.ndim))) if node.conv_mode.name == "CONVOLUTION" else w
    function = getattr(F, f"conv{x.ndim - 2}d")
    return function(pad(node, x), w, None, node.stride, 0, node.dilation, x.shape[1] // w.shape[1])


def zeros(tensor):
    return torch.zeros(tensor.dims, dtype=torch.float64)


def windows(node, x, fill):
    """[N, C, outputs..., window volume]"""
    x = pad(node, x, fill)
    for axis, (size, step) in enumerate(zip(node.window, node.stride, strict=True)):
        x = x.unfold(2 + axis, size, step)
    return x.flatten(-len(node.window))


def pooling(node, x):
    places = windows(node, torch.arange(x[0, 0].numel()).reshape(x.shape[2:]).expand(x.shape), -1)
    values, inside = windows(node, x, 0), places >= 0
    if node.resample_mode.name != "MAXPOOL":
        counts = inside.sum(-1).clamp(min=1) if "EXCLUDE" in node.resample_mode.name else values.shape[-1]
        return values.sum(-1) / counts
    competing = inside if node.padding_mode.name == "NEG_INF_PAD" else torch.ones_like(inside)
    y = values.masked_fill(~competing, -math.inf).amax(-1, keepdim=True)
    first = (competing & ((values == y) | values.isnan())).byte().argmax(-1, keepdim=True)
    lowest = torch.finfo(torch.float64 if node.y.data_type is DataType.DOUBLE else torch.float32).min
    return {"y": y.masked_fill(~competing.any(-1, keepdim=True), lowest), "index": places.gather(-1, first)}


def pooling_backward(node, dy, index=None):
    if index is None:
        return pullback(lambda x: pooling(node, x), dy, zeros(node.dx))[0]
    named = (index >= 0) & (index < math.prod(node.dx.dims[2:]))
    picked = (index * named).flatten(2)
    return pullback(lambda x: x.flatten(2).gather(2, picked), (dy * named).flatten(2), zeros(node.dx))[0]


def spread(array, dims, repeats=None):
    for axis, extent in enumerate(dims):
        array = array.repeat_interleave(repeats[axis] if repeats else extent // array.shape[axis], axis)
    return array[tuple(map(slice, dims))]


def moe(node, token, weight, first_token_offset, token_index=None, token_ks=None):
    starts, mode = first_token_offset.flatten(), node.mode.name if hasattr(node, "mode") else "NONE"
    rows = token_index.numel() if mode == "GATHER" else token.shape[1]
    output = torch.zeros(node.output.dims[1] if mode == "SCATTER" else rows, weight.shape[2], dtype=token.dtype)
    for row in range(starts[0], rows):
        expert = (int((starts <= row).sum()) - 1) % len(weight)
        source = token_index[0, row, 0] if mode == "GATHER" else row
        target = token_index[0, row, 0] * node.top_k + token_ks[0, row, 0] if mode == "SCATTER" else row
        output[target] = token[0, source] @ weight[expert]
    return output[None]


def quantize(node, x):
    data_type = node.y.data_type
    info = (ml_dtypes.finfo if data_type.is_float else ml_dtypes.iinfo)(data_type.numpy)
    blocks = x.abs().split(node.block_size, node.block_axis)
    needed = torch.cat([b.amax(node.block_axis, keepdim=True) for b in blocks], node.block_axis) / float(info.max)
    if node.scale.data_type is DataType.FLOAT:
        scale = torch.where(needed.float() < needed, needed.float().nextafter(torch.tensor(math.inf)), needed.float())
    else:
        scales = torch.from_numpy(finite_values(node.scale.data_type)[0])
        scale = scales[torch.searchsorted(scales, needed.contiguous()).clamp(max=len(scales) - 1)]
    divisor = spread(scale.double(), x.shape, node.blocks)
    y = torch.where(divisor == 0, 0, x / divisor)
    return {"y": y if data_type.is_float else y.round(), "scale": scale.double()}


def dequantize(node, x, scale):
    scale = spread(scale.double(), x.shape, node.blocks)
    return x * (0.5**scale if node.is_negative_scale else scale)


def gather(node, x, index):
    return x[(*[slice(None)] * node.axis, index)]


def scatter_add(node, updates, index):
    return pullback(lambda x: gather(node, x, index), updates.double(), zeros(node.y))[0].to(updates.dtype)


def random(node, seed):
    values = np.array([(philox(seed.item(), i, 0, node.stream, 0)[0] >> 8) / 2**24 for i in range(node.y.size)])
    if node.y.data_type.bits == 16:
        below = finite_values(node.y.data_type)[0]
        values = below[np.searchsorted(below, values, "right") - 1]
    return torch.from_numpy(values)


ORACLES = {
    "Batchnorm": batchnorm,
    "BatchnormBackward": norm_backward(batchnorm),
    "BatchnormInference": batchnorm_inference,
    "BatchnormInferenceVarianceExt": batchnorm_inference,
    "BlockScaleDequantize": dequantize,
    "BlockScaleQuantize": quantize,
    "Concat": lambda node, xs: torch.cat(xs, node.axis),
    "ConvolutionBwd": lambda node, dy, w: pullback(lambda x: convolution(node, x, w), dy, zeros(node.dx))[0],
    "ConvolutionFwd": convolution,
    "ConvolutionWrw": lambda node, x, dy: pullback(lambda w: convolution(node, x, w), dy, zeros(node.dw))[0],
    "Gather": gather,
    "Layernorm": layernorm,
    "LayernormBackward": norm_backward(layernorm),
    "Matmul": lambda node, a, b: spread(a, node.c.dims[:-2]) @ spread(b, node.c.dims[:-2]),
    "MoeGroupedMatmul": moe,
    "MoeGroupedMatmulBwd": lambda node, doutput, token, first_token_offset: pullback(
        lambda weight: moe(node, token, weight, first_token_offset), doutput, zeros(node.dweight)
    )[0],
    "Pointwise": pointwise,
    "RMSNorm": rmsnorm,
    "RMSNormBackward": norm_backward(rmsnorm),
    "Random": random,
    "Reduction": reduction,
    "ResampleBwd": pooling_backward,
    "ResampleFwd": pooling,
    "ScatterAdd": scatter_add,
    "View": lambda node, x: x.contiguous().flatten().as_strided(node.y.dims, node.strides, node.offset),
}
