"""Matrix products and convolutions."""

from collections.abc import Sequence
from typing import Any

import torch

from hipserve.graph import ConvolutionBwd, ConvolutionFwd, ConvolutionWrw, Matmul
from hipserve.torch.lowering.table import Call, lowers
from hipserve.torch.values import Dims, Value, node, pointwise, reduce, reshape, wide

Extents = Sequence[int]


def _product(a: Value, b: Value, dtype: torch.dtype) -> Value:
    return node(Matmul, {"c": ((*a.dims[:-1], b.dims[-1]), dtype)}, a=a, b=b)[0]


@lowers("mm", "bmm")
def product(call: Call, a: Value, b: Value) -> Value:
    return _product(a, b, call.dtype)


@lowers("addmm", "baddbmm")
def add_product(call: Call, bias: Value, a: Value, b: Value, beta: float = 1, alpha: float = 1) -> Value:
    scaled = _product(a, b, wide(call.dtype)) * alpha
    return pointwise("ADD", scaled, bias if beta == 1 else bias * beta, dtype=call.dtype) if beta else scaled


def per_axis(extents: Extents, image: Value) -> Dims:
    """PyTorch lets one number stand for every spatial axis."""
    return tuple(extents) * ((image.rank - 2) // len(extents))


def per_channel(vector: Value, image: Value) -> Value:
    return reshape(vector, (1, vector.size, *(1,) * (image.rank - 2)))


def _geometry(x: Value, stride: Extents, padding: Extents, dilation: Extents) -> dict[str, Dims]:
    given = {"stride": stride, "pre_padding": padding, "post_padding": padding, "dilation": dilation}
    return {name: per_axis(extents, x) for name, extents in given.items()}


@lowers("convolution")
def convolution(
    call: Call,
    x: Value,
    w: Value,
    bias: Value | None,
    stride: Extents,
    padding: Extents,
    dilation: Extents,
    transposed: bool,
    *_: Any,
) -> Value:
    geometry, shape = _geometry(x, stride, padding, dilation), (call.dims, wide(call.dtype) if bias else call.dtype)
    if transposed:
        (y,) = node(ConvolutionBwd, {"dx": shape}, dy=x, w=w, **geometry)
    else:
        (y,) = node(ConvolutionFwd, {"y": shape}, x=x, w=w, **geometry)
    return pointwise("ADD", y, per_channel(bias, y), dtype=call.dtype) if bias else y


@lowers("convolution_backward")
def convolution_backward(
    call: Call,
    dy: Value,
    x: Value,
    w: Value,
    bias_dims: Extents | None,
    stride: Extents,
    padding: Extents,
    dilation: Extents,
    transposed: bool,
    *_: Any,
) -> tuple[Value, Value, Value]:
    """The weight's gradient comes after its last reader, so that its update can follow at once."""
    geometry = _geometry(x, stride, padding, dilation)
    if transposed:
        (dx,) = node(ConvolutionFwd, {"y": (x.dims, x.dtype)}, x=dy, w=w, **geometry)
        (dw,) = node(ConvolutionWrw, {"dw": (w.dims, w.dtype)}, x=dy, dy=x, **geometry)
    else:
        (dx,) = node(ConvolutionBwd, {"dx": (x.dims, x.dtype)}, dy=dy, w=w, **geometry)
        (dw,) = node(ConvolutionWrw, {"dw": (w.dims, w.dtype)}, x=x, dy=dy, **geometry)
    return dx, dw, reduce("ADD", dy, [0, *range(2, dy.rank)])
