"""Batch, layer and RMS normalization."""

from collections.abc import Sequence
from typing import Any

import torch

from hipserve.graph import (
    Batchnorm,
    BatchnormBackward,
    BatchnormInferenceVarianceExt,
    Layernorm,
    LayernormBackward,
    RMSNorm,
    RMSNormBackward,
)
from hipserve.torch.lowering.contraction import per_channel
from hipserve.torch.lowering.table import Call, lowers
from hipserve.torch.values import Dims, Value, full, node, reshape, uncast, wide

_RUNNING_MEAN, _RUNNING_VARIANCE = 3, 4  # among the arguments, which the op's schema does not mark as written


def _or(parameter: Value | None, number: float, dims: Dims, x: Value) -> Value:
    return parameter or full(dims, number, wide(x.dtype))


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
    scale, shift = (per_channel(_or(each, number, x.dims[1:2], x), x) for each, number in ((weight, 1), (bias, 0)))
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
    scale = per_channel(_or(weight, 1, x.dims[1:2], x), x)
    outputs = {"dx": (x.dims, x.dtype), "dscale": (scale.dims, scale.dtype), "dbias": (scale.dims, scale.dtype)}
    saved = {"mean": per_channel(uncast(mean), x), "inv_variance": per_channel(uncast(inv_variance), x)}
    return node(BatchnormBackward, outputs, dy=dy, x=x, scale=scale, **saved)


@lowers("native_layer_norm")
def layer_norm(
    call: Call, x: Value, dims: Sequence[int], weight: Value | None, bias: Value | None, epsilon: float
) -> Sequence[Value]:
    statistic = tuple(call.out[1].shape), wide(x.dtype)
    return node(
        Layernorm,
        {"y": call.shape, "mean": statistic, "inv_variance": statistic},
        x=x,
        scale=_or(weight, 1, tuple(dims), x),
        bias=_or(bias, 0, tuple(dims), x),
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
    scale = _or(weight, 1, tuple(dims), x)
    outputs = {"dx": (x.dims, x.dtype), "dscale": (scale.dims, scale.dtype), "dbias": (scale.dims, scale.dtype)}
    saved = {"mean": uncast(mean), "inv_variance": uncast(inv_variance)}
    return node(
        LayernormBackward, outputs, dy=reshape(dy, x.dims), x=x, scale=scale, normalized_dim_count=len(dims), **saved
    )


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
