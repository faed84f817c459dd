"""Convolution and its gradients as implicit matrix products: windows are read in place, never unfolded."""

import math

from hipserve.engines.contraction.factors import Axes
from hipserve.engines.contraction.geometry import Geometry
from hipserve.engines.contraction.product import Multiplier, term
from hipserve.engines.fusion.blocks import block_size, in_block
from hipserve.engines.fusion.expr import (
    INT32,
    TRUE,
    Expr,
    below,
    every,
    inside,
    lookup,
    masked,
    maximum,
    number,
    rewrite,
    where,
)
from hipserve.engines.fusion.grids import ceil_div
from hipserve.engines.fusion.lower.windows import Covering, share_loads
from hipserve.engines.fusion.program import MOST_UNROLLED_TAPS, Program
from hipserve.engines.index import ZERO, Index, axes, spread, variables, volume
from hipserve.engines.layout import channels_last
from hipserve.graph import ConvolutionBwd, ConvolutionFwd, ConvolutionWrw

_WORTH_UNROLLING = 4096  # elements of dy for each processor
_MOST_BAND_TERMS = 100  # products that a thread works out in one step, over all taps and rows


def forward(multiplier: Multiplier, node: ConvolutionFwd) -> None:
    program, windows = multiplier.program, axes(node.y.dims[2:])
    shape = Geometry(program, node)
    left, channel, taps = shape.image(windows)
    if (is_real := shape.is_real(channel, taps)) is TRUE:
        right = program.read(shape.weights(), shape.weight_at(channel, taps))
    else:
        at = [shape.filter, channel, *taps]
        dims = [index.high + 1 for index in at]
        weights = program.temporary(node.w.data_type, dims, channels_last(dims))
        program.move(weights, at, node.w, shape.weight_at(channel, taps), is_real)
        # An added tap lies on a real pixel, and zero times an infinite one would not be zero.
        left, right = masked(left, below(taps[-1], shape.taps[-1])), program.read(weights, at)
    over = Axes([shape.group], [shape.sample, *windows], [shape.filter], [*taps, channel], shape.is_own(channel))
    total = (multiplier.direct if shape.is_direct else multiplier.sum)(left, right, shape.kind, over)
    written = program.write(node.y, [shape.sample, shape.filter_at, *windows], total)
    if shape.is_direct:
        share_loads(program, written, windows, shape.taps, node.stride)


def weight_gradient(multiplier: Multiplier, node: ConvolutionWrw) -> None:
    program, windows = multiplier.program, axes(node.dy.dims[2:])
    shape = Geometry(program, node)
    right, channel, taps = shape.image(windows)
    left = program.read(shape.gradient(), [shape.sample, shape.filter_at, *windows])
    is_large = node.dy.size >= _WORTH_UNROLLING * program.target.processors
    if shape.is_direct and is_large and not program.style.frugal and math.prod(shape.taps) <= MOST_UNROLLED_TAPS:
        return _tap_by_tap(program, shape, term(left, right, shape.kind), channel, taps, windows)
    over = Axes([shape.group], [shape.filter], [*taps, channel], [shape.sample, *windows])
    total = (multiplier.direct if shape.is_direct else multiplier.sum)(left, right, shape.kind, over)
    at = shape.weight_at(shape.within_group(channel), taps)
    program.write(node.dw, at, total, shape.is_own(channel) & shape.is_real(channel, taps))


def _tap_by_tap(
    program: Program, shape: Geometry, product: Expr, channel: Index, taps: list[Index], windows: list[Index]
) -> None:
    """A depthwise weight gradient as a sum for each tap. They share a kernel, so dy and x are read once for all.

    A thread adds up a band of neighbouring rows at a time, whose windows overlap. With channels last it needs its
    registers for vectors of channels, and takes just one column of the taps.
    """
    if program.operand(shape.x).strides[1] == 1:
        own, others, most = taps[:1], taps[1:], min(8, _MOST_BAND_TERMS // shape.taps[0])
    else:
        own, others, most = taps, [], min(4, _MOST_BAND_TERMS // math.prod(shape.taps)) if len(windows) > 1 else 1
    height = windows[0].high + 1
    band = block_size(height, most)
    bands, within = axes([ceil_div(height, band), band])
    row, counts = in_block(bands, within, height)
    product = where(counts, rewrite([product], dict.fromkeys(variables(windows[:1]), row))[0], 0)
    kept, over = [shape.group, shape.filter, channel, *others], [shape.sample, bands, *windows[1:]]
    for position in range(volume(variables(own))):
        tap = spread(ZERO + position, variables(own))
        total = program.reduce("sum", program.fold("sum", rewrite([product], tap)[0], kept, [within]), kept, over)
        program.write(shape.w, shape.weight_at(channel, [index.substitute(tap) for index in taps]), total)


def data_gradient(multiplier: Multiplier, node: ConvolutionBwd) -> None:
    """Pixels with the same remainder by the stride are reached by the same taps, and make one product of the batch."""
    program, image = multiplier.program, node.dx.dims[2:]
    shape = Geometry(program, node)
    (channel,) = axes([shape.channels])
    periods = [1 if shape.is_direct else min(stride, extent) for stride, extent in zip(node.stride, image, strict=True)]
    phases, pixels = axes(periods), axes(map(ceil_div, image, periods))
    position = [pixel * period + phase for pixel, period, phase in zip(pixels, periods, phases, strict=True)]
    coverings = [
        Covering(*axis) for axis in zip(position, shape.taps, node.stride, node.pre_padding, node.dilation, strict=True)
    ]
    is_uniform = shape.is_direct or not any(
        covering.count.terms or covering.is_reached is not TRUE for covering in coverings
    )
    summed, turns, count = _uniform_turns(coverings) if is_uniform else _counted_turns(coverings)
    pairs = list(zip(coverings, turns, strict=True))
    windows, taps = (
        [covering.window(turn) for covering, turn in pairs],
        [covering.tap(turn) for covering, turn in pairs],
    )
    exists = every(covering.exists(turn) for covering, turn in pairs)
    if count is not None:
        exists &= number(summed[0], INT32) < count
    left = program.read(
        shape.gradient(), [shape.sample, shape.filter_at, *windows], exists & inside(windows, node.dy.dims[2:])
    )
    right = program.read(shape.weights(), shape.weight_at(channel, taps), exists)
    over = Axes(
        [shape.group, *phases], [shape.sample, *pixels], [channel], [*summed, shape.filter], shape.is_own(channel)
    )
    if shape.is_direct:
        total = multiplier.direct(left, right, shape.kind, over)
    else:
        total = multiplier.sum(left, right, shape.kind, over, count and count * shape.filters, shape.filters)
    at = [shape.sample, shape.group * shape.channels + channel, *position]
    written = program.write(node.dx, at, total, inside(position, image))
    if shape.is_direct:
        share_loads(program, written, position, shape.taps, [1] * len(image))


def _uniform_turns(coverings: list[Covering]) -> tuple[list[Index], list[Index], Expr | None]:
    turns = axes(covering.most for covering in coverings)
    return turns, turns, None


def _counted_turns(coverings: list[Covering]) -> tuple[list[Index], list[Index], Expr | None]:
    """One variable that runs through just the taps that reach a phase: it, the turn on each axis, and their number."""
    (step,) = axes([math.prod(covering.most for covering in coverings)])
    counts = [where(covering.is_reached, number(covering.count, INT32), 0) for covering in coverings]
    rest, turns = number(step, INT32), []
    for covering, count in zip(reversed(coverings), reversed(counts), strict=True):
        turns.append(lookup(rest % maximum(count, 1), covering.most) if covering.most > 1 else ZERO)
        rest = rest // maximum(count, 1) if covering.most > 1 else rest
    return [step], turns[::-1], math.prod(counts[1:], start=counts[0])
