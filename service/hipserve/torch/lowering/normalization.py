"""Batch, layer, group and RMS normalization."""

from collections.abc import Sequence
from typing import Any

import torch

from hipserve.graph import (
    Batchnorm,
    BatchnormBackward,
    BatchnormInference,
    BatchnormInferenceVarianceExt,
    Layernorm,
    LayernormBackward,
    RMSNorm,
    RMSNormBackward,
)
from hipserve.torch.lowering.contraction import per_channel
from hipserve.torch.lowering.table import Call, lowers
from hipserve.torch.values import (
    Dims,
    Result,
    Value,
    expand,
    full,
    made_by,
    node,
    pointwise,
    reduce,
    reshape,
    uncast,
    wide,
)

_RUNNING_MEAN, _RUNNING_VARIANCE = 3, 4  # among the arguments, which the op's schema does not mark as written


def _or_filled(parameter: Value | None, number: float, dims: Dims, x: Value) -> Value:
    return parameter or full(dims, number, wide(x.dtype))


def _channels(parameter: Value | None, default: float, x: Value) -> Value:
    return per_channel(_or_filled(parameter, default, x.dims[1:2], x), x)


@lowers("native_batch_norm")
def batch_norm(
    call: Call,
    x: Value,
    weight: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Sequence[Value]:
    scale, shift = _channels(weight, 1, x), _channels(bias, 0, x)
    fields = {"x": x, "scale": scale, "bias": shift, "epsilon": full((), epsilon, wide(x.dtype))}
    if not training:
        assert mean and variance
        fields |= {"mean": per_channel(mean, x), "variance": per_channel(variance, x)}
        return *node(BatchnormInferenceVarianceExt, {"y": call.shape}, **fields), mean, variance
    statistic = scale.dims, wide(x.dtype)
    outputs = {"y": call.shape, "mean": statistic, "inv_variance": statistic}
    if not (mean and variance):
        return node(Batchnorm, outputs, **fields)
    outputs |= dict.fromkeys(["next_running_mean", "next_running_variance"], (scale.dims, mean.dtype))
    fields |= {"prev_running_mean": per_channel(mean, x), "prev_running_variance": per_channel(variance, x)}
    *results, mean, variance = node(Batchnorm, outputs, momentum=full((), momentum, wide(x.dtype)), **fields)
    call.overwrite(_RUNNING_MEAN, mean)
    call.overwrite(_RUNNING_VARIANCE, variance)
    return results


@lowers("native_batch_norm_backward")
def batch_norm_backward(
    call: Call,
    dy: Value,
    x: Value,
    weight: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    mean: Value,
    inv_variance: Value,
    training: bool,
    *_: Any,
) -> Any:
    if not training:
        return NotImplemented
    scale = _channels(weight, 1, x)
    outputs = {"dx": (x.dims, x.dtype), "dscale": (scale.dims, scale.dtype), "dbias": (scale.dims, scale.dtype)}
    saved = {"mean": per_channel(uncast(mean), x), "inv_variance": per_channel(uncast(inv_variance), x)}
    return node(BatchnormBackward, outputs, dy=dy, x=x, scale=scale, **saved)


def normalized_again(y: Value) -> Value | None:
    """A batchnorm's result from its input. The gradient reads that input anyway, so it is cheaper than loading y."""
    if not (isinstance(y, Result) and y.slot == "y" and (fields := made_by(y, Batchnorm))):
        return None
    saved = {slot: Result(*y.op.outputs[slot], y.op, slot) for slot in ("mean", "inv_variance")}
    inputs = {name: fields[name] for name in ("x", "scale", "bias")}
    return node(BatchnormInference, {"y": (y.dims, y.dtype)}, **inputs, **saved)[0]


@lowers("native_layer_norm")
def layer_norm(
    call: Call, x: Value, dims: Sequence[int], weight: Value | None, bias: Value | None, epsilon: float
) -> Sequence[Value]:
    statistic = tuple(call.out[1].shape), wide(x.dtype)
    return node(
        Layernorm,
        {"y": call.shape, "mean": statistic, "inv_variance": statistic},
        x=x,
        scale=_or_filled(weight, 1, tuple(dims), x),
        bias=_or_filled(bias, 0, tuple(dims), x),
        epsilon=full((), epsilon, wide(x.dtype)),
        normalized_dim_count=len(dims),
    )


@lowers("native_layer_norm_backward")
def layer_norm_backward(
    call: Call,
    dy: Value,
    x: Value,
    dims: Sequence[int],
    mean: Value,
    inv_variance: Value,
    weight: Value | None,
    *_: Any,
) -> Sequence[Value]:
    scale = _or_filled(weight, 1, tuple(dims), x)
    outputs = {"dx": (x.dims, x.dtype), "dscale": (scale.dims, scale.dtype), "dbias": (scale.dims, scale.dtype)}
    saved = {"mean": uncast(mean), "inv_variance": uncast(inv_variance)}
    return node(
        LayernormBackward, outputs, dy=reshape(dy, x.dims), x=x, scale=scale, normalized_dim_count=len(dims), **saved
    )


def _group_mean(x: Value, groups: int) -> Value:
    """Over the pixels first, so that no large tensor is reshaped."""
    means = reduce("AVG", x, range(2, x.rank))
    return reduce("AVG", reshape(means, (x.dims[0], groups, x.dims[1] // groups)), [2])


def _for_each_channel(statistic: Value, x: Value) -> Value:
    batch, groups = statistic.dims[:2]
    repeated = expand(reshape(statistic, (batch, groups, 1)), (batch, groups, x.dims[1] // groups))
    return reshape(repeated, x.dims[:2] + (1,) * (x.rank - 2))


@lowers("native_group_norm")
def group_norm(call: Call, x: Value, weight: Value | None, bias: Value | None, *settings: Any) -> Sequence[Value]:
    """Both directions apply factors for each channel to x itself, so no large intermediate has two readers."""
    *_, groups, epsilon = settings
    mean = _group_mean(x, groups)
    centered = x - _for_each_channel(mean, x)
    inv_deviation = pointwise("RSQRT", _group_mean(centered * centered, groups) + epsilon)
    slope = _for_each_channel(inv_deviation, x) * _channels(weight, 1, x)
    shift = _channels(bias, 0, x) - _for_each_channel(mean, x) * slope
    return pointwise("ADD", x * slope, shift, dtype=call.dtype), mean, inv_deviation


@lowers("native_group_norm_backward")
def group_norm_backward(
    call: Call, dy: Value, x: Value, mean: Value, inv_deviation: Value, weight: Value | None, *_: Any
) -> Sequence[Value]:
    groups, pixels, count = mean.dims[1], range(2, x.rank), float(x.size // (x.dims[0] * x.dims[1]))
    mean, inv_deviation = (_for_each_channel(uncast(each), x) for each in (mean, inv_deviation))
    scale, dbias = _channels(weight, 1, x), reduce("ADD", dy, pixels)
    dscale = (reduce("ADD", dy * x, pixels) - dbias * mean) * inv_deviation

    def averaged(sums: Value) -> Value:
        return _for_each_channel(_group_mean(sums * scale, groups), x) * inv_deviation / count

    slope = averaged(dscale) * inv_deviation
    dx = pointwise("ADD", dy * (scale * inv_deviation) - x * slope, mean * slope - averaged(dbias), dtype=x.dtype)
    return dx, reduce("ADD", dscale, [0]), reduce("ADD", dbias, [0])


# On a CPU, PyTorch has no op for RMS normalization. These take rows, and a scale of one row.
torch.library.define("hipserve::rms_norm", "(Tensor x, Tensor scale, float epsilon) -> (Tensor, Tensor)")
torch.library.define(
    "hipserve::rms_norm_backward", "(Tensor dy, Tensor x, Tensor scale, Tensor inv_rms) -> (Tensor, Tensor)"
)
torch.library.register_fake(
    "hipserve::rms_norm", lambda x, *_: (x.new_empty(x.shape), x.new_empty(len(x), 1, dtype=wide(x.dtype)))
)
torch.library.register_fake(
    "hipserve::rms_norm_backward", lambda dy, x, scale, _: (x.new_empty(x.shape), torch.empty_like(scale))
)
torch.library.register_autograd(
    "hipserve::rms_norm",
    lambda ctx, dy, _: (*torch.ops.hipserve.rms_norm_backward(dy, *ctx.saved_tensors), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs[:2], output[1]),
)


@lowers("hipserve::rms_norm")
def rms_norm(call: Call, x: Value, scale: Value, epsilon: float) -> Sequence[Value]:
    outputs = {"y": call.shape, "inv_rms": ((x.dims[0], 1), wide(x.dtype))}
    return node(RMSNorm, outputs, x=x, scale=scale, epsilon=full((), epsilon, wide(x.dtype)))


@lowers("hipserve::rms_norm_backward")
def rms_norm_backward(call: Call, dy: Value, x: Value, scale: Value, inv_rms: Value) -> Sequence[Value]:
    outputs = {"dx": call.shape, "dscale": (scale.dims, scale.dtype)}
    return node(RMSNormBackward, outputs, dy=dy, x=x, scale=scale, inv_rms=inv_rms)
