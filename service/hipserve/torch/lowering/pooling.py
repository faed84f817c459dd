"""Max and average pooling."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from hipserve.graph import ResampleBwd, ResampleFwd
from hipserve.torch.lowering.contraction import Extents, per_axis
from hipserve.torch.lowering.resizing import averaging_taps, resized
from hipserve.torch.lowering.table import Call, Refusal, lowers
from hipserve.torch.values import Dims, Value, node, reshape, uncast


def _batched(x: Value, spatial: int) -> Value:
    return reshape(x, (1, *x.dims)[-spatial - 2 :])


def _window(x: Value, pooled: Dims, size: Extents, stride: Extents, padding: Extents) -> dict[str, Any]:
    """With `ceil_mode`, the last window hangs over the padding: there is more of it at the far end."""
    size, stride, padding = (per_axis(extents, x) for extents in (size, stride or size, padding))
    axes = zip(x.dims[2:], pooled[2 - x.rank :], size, stride, padding, strict=True)
    post = tuple(max(pad, (count - 1) * step + width - extent - pad) for extent, count, width, step, pad in axes)
    return {"window": size, "stride": stride, "pre_padding": padding, "post_padding": post}


def _max_window(
    x: Value,
    pooled: Dims,
    size: Extents,
    stride: Extents = (),
    padding: Extents = (0,),
    dilation: Extents = (1,),
    ceil_mode: bool = False,
) -> dict[str, Any]:
    if set(dilation) != {1}:
        raise Refusal(f"its dilation is {list(dilation)}; pooling takes none")
    return _window(x, pooled, size, stride, padding) | {"resample_mode": "MAXPOOL", "padding_mode": "NEG_INF_PAD"}


def _average_window(
    x: Value,
    pooled: Dims,
    size: Extents,
    stride: Extents = (),
    padding: Extents = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> dict[str, Any]:
    window, counts_padding = _window(x, pooled, size, stride, padding), count_include_pad and any(padding)
    if divisor_override:
        raise Refusal("divisor_override is set; scale the result instead")
    if counts_padding and window["post_padding"] != window["pre_padding"]:
        raise Refusal("it has padding, ceil_mode and count_include_pad together; any two work")
    return window | {"resample_mode": f"AVGPOOL_{'INCLUDE' if counts_padding else 'EXCLUDE'}_PADDING"}


def _max_pool(spatial: int, call: Call, x: Value, *settings: Any) -> Sequence[Value]:
    x = _batched(x, spatial)
    dims = (*x.dims[:2], *call.dims[-spatial:])
    outputs = {"y": (dims, x.dtype), "index": (dims, torch.int32)}
    return node(ResampleFwd, outputs, x=x, **_max_window(x, dims, *settings))


def _max_pool_backward(spatial: int, call: Call, dy: Value, x: Value, *settings: Any) -> Value:
    x, dy, index = (_batched(each, spatial) for each in (x, dy, uncast(settings[-1])))
    window = _max_window(x, dy.dims, *settings[:-1])
    return node(ResampleBwd, {"dx": (x.dims, x.dtype)}, dy=dy, index=index, **window)[0]


def _average_pool(spatial: int, call: Call, x: Value, *settings: Any) -> Value:
    x = _batched(x, spatial)
    dims = (*x.dims[:2], *call.dims[-spatial:])
    return node(ResampleFwd, {"y": (dims, x.dtype)}, x=x, **_average_window(x, dims, *settings))[0]


def _average_pool_backward(spatial: int, call: Call, dy: Value, x: Value, *settings: Any) -> Value:
    x, dy = _batched(x, spatial), _batched(dy, spatial)
    return node(ResampleBwd, {"dx": (x.dims, x.dtype)}, dy=dy, **_average_window(x, dy.dims, *settings))[0]


def _even_window(spatial: int, x: Value, pooled: Extents) -> tuple[Dims, Dims] | None:
    """The window and the stride of adaptive pooling, if all its windows are alike."""
    pairs = list(zip(x.dims[-spatial:], pooled[-spatial:], strict=True))
    sizes = tuple(extent // count for extent, count in pairs)
    return None if any(extent % count for extent, count in pairs) else (sizes, sizes)


def _adaptive_average(spatial: int, call: Call, x: Value, pooled: Extents) -> Value:
    if window := _even_window(spatial, x, call.dims):
        return _average_pool(spatial, call, x, *window)
    return resized(x, pooled, list(map(averaging_taps, x.dims[-spatial:], pooled)))


def _adaptive_average_backward(spatial: int, call: Call, dy: Value, x: Value) -> Value:
    if window := _even_window(spatial, x, dy.dims):
        return _average_pool_backward(spatial, call, dy, x, *window)
    taps = map(averaging_taps, x.dims[-spatial:], dy.dims[-spatial:])
    return resized(dy, x.dims[-spatial:], [each.transposed() for each in taps])


def _adaptive_max(spatial: int, call: Call, x: Value, pooled: Extents) -> Sequence[Value]:
    if not (window := _even_window(spatial, x, call.dims)):
        raise Refusal(f"pooling {list(x.dims[-spatial:])} to {list(pooled)} takes uneven windows; choose divisors")
    return _max_pool(spatial, call, x, *window)


def _adaptive_max_backward(spatial: int, call: Call, dy: Value, x: Value, index: Value) -> Value:
    return _max_pool_backward(spatial, call, dy, x, *_even_window(spatial, x, dy.dims) or (), index)


for _spatial in (2, 3):
    lowers(f"max_pool{_spatial}d_with_indices")(partial(_max_pool, _spatial))
    lowers(f"max_pool{_spatial}d_with_indices_backward")(partial(_max_pool_backward, _spatial))
    lowers(f"avg_pool{_spatial}d")(partial(_average_pool, _spatial))
    lowers(f"avg_pool{_spatial}d_backward")(partial(_average_pool_backward, _spatial))
    lowers(f"_adaptive_avg_pool{_spatial}d")(partial(_adaptive_average, _spatial))
    lowers(f"_adaptive_avg_pool{_spatial}d_backward")(partial(_adaptive_average_backward, _spatial))
    lowers(f"adaptive_max_pool{_spatial}d")(partial(_adaptive_max, _spatial))
    lowers(f"adaptive_max_pool{_spatial}d_backward")(partial(_adaptive_max_backward, _spatial))
