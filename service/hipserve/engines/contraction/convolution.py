"""Convolution and its gradients as implicit matrix products: windows are read in place, never unfolded."""

from __future__ import annotations

import math
from dataclasses import dataclass

from hipserve.engines.contract import Operand
from hipserve.engines.contraction.product import Axes, Multiplier, factor_kind
from hipserve.engines.fusion.expr import INT32, TRUE, Expr, below, every, inside, lookup, maximum, number, where
from hipserve.engines.fusion.grids import ceil_div
from hipserve.engines.fusion.lower.windows import Covering
from hipserve.engines.fusion.program import Coordinates, Program
from hipserve.engines.index import ZERO, Index, axes
from hipserve.engines.layout import channels_last
from hipserve.graph import ConvMode, ConvolutionBwd, ConvolutionFwd, ConvolutionWrw, DataType, Tensor, row_major

Convolution = ConvolutionFwd | ConvolutionBwd | ConvolutionWrw
_VECTOR_BITS = 128


@dataclass(frozen=True)
class _Windows:
    """A copy of a thin image, with zero padding and enough channels that each row of a window is whole vectors."""

    image: Operand
    taps: tuple[int, ...]  # of the filter, with more along the last axis


class _Geometry:
    def __init__(self, program: Program, node: Convolution) -> None:
        self.program, self.node = program, node
        self.x, self.w, self.y = node.forward
        self.kind = factor_kind(node, [tensor.data_type for tensor in node.inputs])
        self.channels, self.filters, self.taps = self.w.dims[1], self.w.dims[0] // node.groups, self.w.dims[2:]
        self.group, self.sample, self.filter = axes([node.groups, self.x.dims[0], self.filters])
        self.filter_at = self.group * self.filters + self.filter
        # Too little work in a group for a matrix core to help.
        self.is_direct = node.groups > 1 and min(self.channels, self.filters) == 1 and self.channels * self.filters <= 4

    def weight_at(self, channel: Index, taps: Coordinates) -> list[Index]:
        if self.node.conv_mode is ConvMode.CONVOLUTION:
            taps = [tap * -1 + (extent - 1) for tap, extent in zip(taps, self.taps, strict=True)]
        return [self.filter_at, channel, *taps]

    def under(self, windows: Coordinates, taps: Coordinates, padding: tuple[int, ...]) -> list[Index]:
        along = zip(windows, taps, self.node.stride, self.node.dilation, padding, strict=True)
        return [window * stride + tap * dilation - pad for window, tap, stride, dilation, pad in along]

    def vectorized(self, tensor: Tensor) -> Tensor | Operand:
        """The tensor with its channels innermost, as a copy if need be."""
        if tensor.value is not None or self.program.style.frugal or self.is_direct or tensor.data_type.bits < 8:
            return tensor
        operand = self.program.operand(tensor)
        is_plain = math.prod(self.taps) == 1 and set(self.node.stride) == {1} and self.x.dims[2:] == self.y.dims[2:]
        rows_align = operand.strides[-1] == 1 and operand.strides[1] * tensor.data_type.bits % _VECTOR_BITS == 0
        if tensor.dims[1] == 1 or operand.strides[1] == 1 or (is_plain and rows_align):
            return tensor
        return self.program.copy(tensor, channels_last(tensor.dims))

    def weights(self) -> Tensor | Operand:
        """Where lanes run over a depthwise convolution's channels, the filters should lie that way too."""
        if not self.is_direct or self.program.style.frugal or self.w.value is not None or self.w.data_type.bits < 8:
            return self.vectorized(self.w)
        is_transposed = (
            self.program.operand(self.node.outputs[0]).strides[1] == 1 < self.program.operand(self.w).strides[0]
        )
        return self.program.copy(self.w, (0, *row_major(self.w.dims[1:]))) if is_transposed else self.w

    def aligned_windows(self) -> _Windows | None:
        node, x, vector = self.node, self.x, _VECTOR_BITS // self.x.data_type.bits
        if (
            node.groups > 1
            or self.channels % vector == 0
            or self.program.style.frugal
            or not 2 < vector <= 16
            or x.value is not None
        ):
            return None
        unit = vector // math.gcd(vector, node.stride[-1]) if node.dilation[-1] == 1 else vector
        channels = ceil_div(self.channels, unit) * unit
        together = vector // math.gcd(vector, channels)
        taps = (*self.taps[:-1], ceil_div(self.taps[-1], together) * together)
        along = zip(self.y.dims[2:], taps, node.stride, node.dilation, strict=True)
        *extents, last = (
            (windows - 1) * stride + (reach - 1) * dilation + 1 for windows, reach, stride, dilation in along
        )
        dims = (x.dims[0], channels, *extents, ceil_div(last, together) * together)
        if math.prod(dims) > 8 * x.size + 2**16:
            return None
        image, at = self.program.temporary(x.data_type, dims, channels_last(dims)), axes(dims)
        source = [*at[:2], *(index - pad for index, pad in zip(at[2:], node.pre_padding, strict=True))]
        self.program.write(image, at, self.program.read(x, source, inside(source, x.dims)))
        return _Windows(image, taps)

    def image_factor(self, windows: Coordinates, aligned: _Windows | None) -> tuple[Expr, Index, list[Index]]:
        """The element of x under a tap, with the variables for its channel and its tap."""
        if aligned:
            channel, *taps = axes([aligned.image.dims[1], *aligned.taps])
            under = self.under(windows, taps, (0,) * len(taps))
            return self.program.read(aligned.image, [self.sample, channel, *under]), channel, taps
        channel, *taps = axes([self.channels, *self.taps])
        under = self.under(windows, taps, self.node.pre_padding)
        at = [self.sample, self.group * self.channels + channel, *under]
        return self.program.read(self.vectorized(self.x), at, inside(under, self.x.dims[2:])), channel, taps


def forward(multiplier: Multiplier, node: ConvolutionFwd) -> None:
    program, windows = multiplier.program, axes(node.y.dims[2:])
    shape = _Geometry(program, node)
    aligned = shape.aligned_windows()
    left, channel, taps = shape.image_factor(windows, aligned)
    if aligned:
        dims = (node.w.dims[0], aligned.image.dims[1], *aligned.taps)
        weights, at = (
            program.temporary(
                node.w.data_type if node.w.data_type.bits >= 8 else DataType.HALF, dims, channels_last(dims)
            ),
            [shape.filter, channel, *taps],
        )
        is_real = below(channel, shape.channels) & below(taps[-1], shape.taps[-1])
        program.write(weights, at, program.read(node.w, shape.weight_at(channel, taps), is_real))
        # An added tap lies on a real pixel, and zero times an infinite one would not be zero.
        left, right = where(below(taps[-1], shape.taps[-1]), left, 0), program.read(weights, at)
    else:
        right = program.read(shape.weights(), shape.weight_at(channel, taps))
    over = Axes([shape.group], [shape.sample, *windows], [shape.filter], [*taps, channel])
    total = (multiplier.direct if shape.is_direct else multiplier.sum)(left, right, shape.kind, over)
    written = program.write(node.y, [shape.sample, shape.filter_at, *windows], total)
    if shape.is_direct:
        program.share_loads(written, windows, shape.taps, node.stride)


def weight_gradient(multiplier: Multiplier, node: ConvolutionWrw) -> None:
    program, windows = multiplier.program, axes(node.dy.dims[2:])
    shape = _Geometry(program, node)
    right, channel, taps = shape.image_factor(windows, shape.aligned_windows())
    left = program.read(shape.vectorized(node.dy), [shape.sample, shape.filter_at, *windows])
    over = Axes([shape.group], [shape.filter], [*taps, channel], [shape.sample, *windows])
    total = (multiplier.direct if shape.is_direct else multiplier.sum)(left, right, shape.kind, over)
    is_real = below(channel, shape.channels) & below(taps[-1], shape.taps[-1])
    program.write(node.dw, shape.weight_at(channel, taps), total, is_real)


def data_gradient(multiplier: Multiplier, node: ConvolutionBwd) -> None:
    """Pixels with the same remainder by the stride are reached by the same taps, and make one product of the batch."""
    program, image = multiplier.program, node.dx.dims[2:]
    shape, (channel,) = _Geometry(program, node), axes([node.w.dims[1]])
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
        shape.vectorized(node.dy), [shape.sample, shape.filter_at, *windows], exists & inside(windows, node.dy.dims[2:])
    )
    right = program.read(shape.weights(), shape.weight_at(channel, taps), exists)
    over = Axes([shape.group, *phases], [shape.sample, *pixels], [channel], [*summed, shape.filter])
    if shape.is_direct:
        total = multiplier.direct(left, right, shape.kind, over)
    else:
        total = multiplier.sum(left, right, shape.kind, over, count and count * shape.filters, shape.filters)
    at = [shape.sample, shape.group * shape.channels + channel, *position]
    written = program.write(node.dx, at, total, inside(position, image))
    if shape.is_direct:
        program.share_loads(written, position, shape.taps, [1] * len(image))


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
