"""Interpolation and uneven adaptive pooling: along each axis, an output is a fixed mix of a few inputs.

The gradient is the same mix with the roles exchanged, so it gathers too.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from hipserve.torch.lowering.indexing import take
from hipserve.torch.lowering.table import Call, Refusal, lowers
from hipserve.torch.values import Value, constant, permute, reduce, reshape, where, wide, with_extent

REFLECTION = 2  # among grid_sample's padding modes


class Taps(NamedTuple):
    """A sparse matrix: each of `outputs` gets its weight of one of `inputs`."""

    outputs: torch.Tensor
    inputs: torch.Tensor
    weights: torch.Tensor

    def transposed(self) -> "Taps":
        return Taps(self.inputs, self.outputs, self.weights)


def resized(x: Value, extents: Sequence[int], taps: Sequence[Taps]) -> Value:
    """Gives the last axes those extents. It works with channels last, as the convolutions around it do."""
    channels = x.rank - len(taps) - 1
    x = permute(x, [*range(channels), *range(channels + 1, x.rank), channels])
    for axis, (extent, each) in enumerate(zip(extents, taps, strict=True), channels):
        x = _mixed(x, axis, extent, each)
    return permute(x, [*range(channels), x.rank - 1, *range(channels, x.rank - 1)])


def _mixed(x: Value, axis: int, extent: int, taps: Taps) -> Value:
    outputs, order = taps.outputs.sort(stable=True)
    places = torch.arange(len(outputs)) - torch.searchsorted(outputs, outputs)
    sources = torch.zeros(extent, int(places.max()) + 1, dtype=torch.int32)
    weights = torch.zeros(sources.shape, dtype=wide(x.dtype))
    sources[outputs, places], weights[outputs, places] = taps.inputs[order].int(), taps.weights[order].to(weights.dtype)
    terms = reshape(take(x, constant(sources), axis), (*x.dims[:axis], *sources.shape, *x.dims[axis + 1 :]))
    shares = constant(weights.view(*weights.shape, *[1] * (x.rank - 1 - axis)))
    if weights.ne(1).any():
        terms *= shares
    if not weights.all():
        terms = where(shares.ne(0), terms, 0)  # or infinities would spread
    dims = with_extent(x.dims, axis, extent)
    return reshape(reduce("ADD", terms, [axis + 1]) if terms.dims[axis + 1] > 1 else terms, dims)


def averaging_taps(extent: int, count: int) -> Taps:
    """Those of adaptive average pooling."""
    starts, ends = torch.arange(count) * extent // count, -(torch.arange(1, count + 1) * -extent // count)
    outputs, offsets = (torch.arange(int((ends - starts).max())) < (ends - starts)[:, None]).nonzero(as_tuple=True)
    return Taps(outputs, starts[outputs] + offsets, 1 / (ends - starts)[outputs].double())


def _measured_taps(resize: Callable[[torch.Tensor], torch.Tensor], extent: int, reach: int, dtype: torch.dtype) -> Taps:
    """Asks PyTorch, whose rules for corners and rounding are many. No output may span more than `reach` inputs.

    It then meets at most one tooth of a comb of that period: plain teeth give the weight, numbered ones the place.
    """
    positions = torch.arange(extent)
    combs = (positions % reach == torch.arange(min(reach, extent))[:, None]).to(dtype)
    weights, numbered = resize(combs), resize(combs * (positions // reach))
    found = phases, outputs = weights.nonzero(as_tuple=True)
    return Taps(outputs, (numbered[found] / weights[found]).round().long() * reach + phases, weights[found])


def _interpolation_taps(
    name: str, extents: Sequence[int], counts: Sequence[int], settings: Sequence[Any], dtype: torch.dtype
) -> list[Taps]:
    corners, scales = ((), settings) if "nearest" in name else (settings[:1], settings[1:])
    op, rank = getattr(torch.ops.aten, name).default, len(extents)

    def resize(axis: int, rows: torch.Tensor) -> torch.Tensor:
        """The other axes have two equal elements: with one, PyTorch's antialiasing goes wrong."""
        lines = rows.view(-1, 1, *with_extent((1,) * rank, axis, extents[axis]))
        images = lines.repeat(1, 1, *with_extent((2,) * rank, axis, 1))
        own_scale = [scale if each == axis else None for each, scale in enumerate(scales)]
        results = op(images, with_extent((2,) * rank, axis, counts[axis]), *corners, *own_scale)
        return results.movedim(axis + 2, 1).flatten(2)[..., 0]

    reaches = extents if name.endswith("_aa") else (4,) * len(extents)  # antialiasing widens the window
    return [_measured_taps(partial(resize, axis), n, reaches[axis], wide(dtype)) for axis, n in enumerate(extents)]


def _interpolate(name: str, call: Call, x: Value, counts: Sequence[int], *settings: Any) -> Value:
    if not x.dtype.is_floating_point and "nearest" not in name:
        raise Refusal(f"it is lowered for floats, not for {x.dtype}; convert the image first")
    dtype = x.dtype if x.dtype.is_floating_point else torch.float32
    return resized(x, counts, _interpolation_taps(name, x.dims[2:], counts, settings, dtype))


def _interpolate_backward(name: str, call: Call, dy: Value, counts: Sequence[int], _: Any, *settings: Any) -> Value:
    taps = _interpolation_taps(name, call.dims[2:], counts, settings, dy.dtype)
    return resized(dy, call.dims[2:], [each.transposed() for each in taps])


@lowers("grid_sampler_2d")
def grid_sampler(call: Call, image: Value, grid: Value, mode: int, padding: int, align_corners: bool) -> Any:
    if padding == REFLECTION:
        raise Refusal('its padding_mode is "reflection"; it is lowered for "zeros" and "border"')
    return NotImplemented


_INTERPOLATIONS = (
    *(f"{kind}{rank}d" for kind in ("upsample_nearest", "_upsample_nearest_exact") for rank in (1, 2, 3)),
    *("upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d", "upsample_bicubic2d"),
    *("_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
)
for _name in _INTERPOLATIONS:
    lowers(_name)(partial(_interpolate, _name))
    lowers(f"{_name}_backward")(partial(_interpolate_backward, _name))
