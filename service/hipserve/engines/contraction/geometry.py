"""What the three directions of a convolution share: their variables, and how they read x, w and dy."""

from __future__ import annotations

import math

from hipserve.engines.contract import Operand
from hipserve.engines.contraction.product import factor_kind
from hipserve.engines.contraction.staging import can_copy, has_vectors, vector, whole_vectors
from hipserve.engines.fusion.expr import FLOAT32, HALVES, TRUE, Expr, below, inside, width
from hipserve.engines.fusion.grids import ceil_div
from hipserve.engines.fusion.program import Coordinates, Program
from hipserve.engines.index import Index, axes
from hipserve.engines.layout import channels_last
from hipserve.graph import ConvMode, ConvolutionBwd, ConvolutionFwd, ConvolutionWrw, Tensor, row_major

_MOST_BUNDLED = 64  # bytes of a pixel


class Geometry:
    """`group`, `channels` and `filters` are those of a bundle of groups, which is often just one."""

    def __init__(self, program: Program, node: ConvolutionFwd | ConvolutionBwd | ConvolutionWrw) -> None:
        self.program, self.node = program, node
        self.x, self.w, self.y = node.forward
        self.kind = factor_kind(node, [tensor.data_type for tensor in node.inputs])
        self.channels, self.filters, self.taps = self.w.dims[1], self.w.dims[0] // node.groups, self.w.dims[2:]
        # Too little work in a group for a matrix core to help.
        self.is_direct = node.groups > 1 and min(self.channels, self.filters) == 1 and self.channels * self.filters <= 4
        bundle = self._bundle()
        self._groups, self.channels, self.filters = node.groups // bundle, self.channels * bundle, self.filters * bundle
        self._is_bundled = bundle > 1
        # Float32 loads are wide enough one at a time, so a copy pays only where many taps read it.
        gains = all(vector(each) > 4 for each in node.inputs) or (math.prod(self.taps) > 1 and self.channels > 16)
        self._can_pad = gains and node.groups == 1 and all(can_copy(program, each) for each in node.inputs)
        if self._can_pad and self.y in node.inputs:
            self.filters = whole_vectors(self.filters, self.y)
        self.group, self.sample, self.filter = axes([self._groups, self.x.dims[0], self.filters])
        self.filter_at = self.group * self.filters + self.filter

    def weight_at(self, channel: Index, taps: Coordinates) -> list[Index]:
        if self.node.conv_mode is ConvMode.CONVOLUTION:
            taps = [tap * -1 + (extent - 1) for tap, extent in zip(taps, self.taps, strict=True)]
        return [self.filter_at, channel, *taps]

    def is_real(self, channel: Index, taps: Coordinates) -> Expr:
        """False for the filters, channels and taps that only fill vectors."""
        return below(self.filter_at, self.w.dims[0]) & below(channel, self.channels) & below(taps[-1], self.taps[-1])

    def within_group(self, channel: Index) -> Index:
        """A channel of the bundle, as the filter's own group counts it."""
        if not self._is_bundled:
            return channel
        return channel - self.filter // (self.w.dims[0] // self.node.groups) * self.w.dims[1]

    def is_own(self, channel: Index) -> Expr:
        """False for the channels of the bundle's other groups."""
        return inside([self.within_group(channel)], [self.w.dims[1]]) if self._is_bundled else TRUE

    def gradient(self) -> Tensor | Operand:
        dims = (self.y.dims[0], self.filters * self._groups, *self.y.dims[2:])
        return self._vectorized(self.y) if dims == self.y.dims else self.program.copy(self.y, channels_last(dims), dims)

    def weights(self) -> Tensor | Operand:
        program, w = self.program, self.w
        if self._is_bundled:
            return self._bundled_weights()
        dims, by_filter = (self.filters * self._groups, *w.dims[1:]), (0, *row_major(w.dims[1:]))
        if self.is_direct and can_copy(program, w):  # lanes that run over the channels also run over the filters
            is_transposed = program.operand(self.node.outputs[0]).strides[1] == 1 < program.operand(w).strides[0]
            return program.copy(w, by_filter) if is_transposed else w
        if self._can_pad and self.y in self.node.inputs and (dims != w.dims or self.channels % vector(w)):
            return program.copy(w, by_filter, dims)
        return self._vectorized(w)

    def image(self, windows: Coordinates) -> tuple[Expr, Index, list[Index]]:
        """The element of x under a tap, with the variables for its channel and its tap."""
        if thin := self._thin_image():
            image, reach = thin
            channel, *taps = axes([image.dims[1], *reach])
            under = self._under(windows, taps, (0,) * len(taps))
            return self.program.read(image, [self.sample, channel, *under]), channel, taps
        channel, *taps = axes([self.channels, *self.taps])
        under = self._under(windows, taps, self.node.pre_padding)
        at = [self.sample, self.group * self.channels + channel, *under]
        return self.program.read(self._vectorized(self.x), at, inside(under, self.x.dims[2:])), channel, taps

    def _bundle(self) -> int:
        """How many small groups share one product. Alone, each would load a few bytes of every line."""
        if self.is_direct or self.kind not in (FLOAT32, *HALVES) or not can_copy(self.program, self.w):
            return 1
        most = max(_MOST_BUNDLED // width(self.kind) // max(self.channels, self.filters), 1)
        counts = [count for count in range(1, most + 1) if self.node.groups % count == 0]
        # Forward and the data gradient sum over the bundle's channels, which is quickest for a power of two.
        return max(count for count in counts if count.bit_count() == 1 or isinstance(self.node, ConvolutionWrw))

    def _bundled_weights(self) -> Operand:
        """With zeros for the channels of the bundle's other groups."""
        dims = (self.w.dims[0], self.channels, *self.taps)
        bundled, (channel, *taps) = self.program.temporary(self.w.data_type, dims, channels_last(dims)), axes(dims[1:])
        at, own = ([self.filter_at, each, *taps] for each in (channel, self.within_group(channel)))
        self.program.move(bundled, at, self.w, own, self.is_own(channel)).is_pinned = True
        return bundled

    def _under(self, windows: Coordinates, taps: Coordinates, padding: tuple[int, ...]) -> list[Index]:
        along = zip(windows, taps, self.node.stride, self.node.dilation, padding, strict=True)
        return [window * stride + tap * dilation - pad for window, tap, stride, dilation, pad in along]

    def _vectorized(self, tensor: Tensor) -> Tensor | Operand:
        """The tensor with its channels innermost, as a copy if need be."""
        if self.is_direct or not can_copy(self.program, tensor) or tensor.dims[1] == 1:
            return tensor
        is_matmul = math.prod(self.taps) == 1 and set(self.node.stride) == {1} and self.x.dims[2:] == self.y.dims[2:]
        is_usable = is_matmul and has_vectors(self.program, tensor, len(tensor.dims) - 1)
        if is_usable or self.program.operand(tensor).strides[1] == 1:
            return tensor
        return self.program.copy(tensor, channels_last(tensor.dims))

    def _thin_image(self) -> tuple[Operand, tuple[int, ...]] | None:
        """Where a pixel is not whole vectors: a zero-padded copy in which each row of a window is, and that window."""
        node, x, unit = self.node, self.x, vector(self.x)
        if not self._can_pad or self.channels % unit == 0:
            return None
        grain = unit // math.gcd(unit, node.stride[-1]) if node.dilation[-1] == 1 and self.channels < unit else unit
        channels = ceil_div(self.channels, grain) * grain
        together = unit // math.gcd(unit, channels)
        taps = (*self.taps[:-1], ceil_div(self.taps[-1], together) * together)
        along = zip(self.y.dims[2:], taps, node.stride, node.dilation, strict=True)
        *extents, last = ((count - 1) * stride + (reach - 1) * gap + 1 for count, reach, stride, gap in along)
        dims = (x.dims[0], channels, *extents, ceil_div(last, together) * together)
        if math.prod(dims) > 8 * x.size + 2**16:
            return None
        return self.program.copy(x, channels_last(dims), dims, (0, 0, *node.pre_padding)), taps
