"""Pooling. The backward pass gathers, so it needs no atomics."""

import math

from hipserve.engines.fusion import formats
from hipserve.engines.fusion.expr import (
    FLOAT64,
    INT32,
    INT64,
    Expr,
    const,
    divide,
    every,
    inside,
    maximum,
    minimum,
    number,
    where,
)
from hipserve.engines.fusion.lower.arithmetic import exact_kind, real_kind
from hipserve.engines.fusion.lower.windows import Covering, share_loads
from hipserve.engines.fusion.program import Coordinates, Program, identity
from hipserve.engines.index import Index, axes, flatten, variables
from hipserve.graph import DataType, PaddingMode, ResampleBwd, ResampleFwd, ResampleMode, Tensor


def forward(program: Program, node: ResampleFwd) -> None:
    at, taps, image = axes(node.y.dims), axes(node.window), node.x.dims[2:]
    corner = _corner(node, at[2:])
    under = [start + tap for start, tap in zip(corner, taps, strict=True)]
    exists = inside(under, image)
    x = program.read(node.x, [*at[:2], *under], exists)
    fold = program.fold if variables(at[2:]) else program.reduce  # a lone window has no neighbours to share with
    if node.resample_mode is not ResampleMode.MAXPOOL:
        total = fold("sum", x.to(real_kind(node)), at, taps)
        return share_loads(
            program,
            program.write(node.y, at, divide(total, _divisor(node, at[2:], image, total.kind))),
            at[2:],
            node.window,
            node.stride,
        )
    x, skips_padding = x.to(exact_kind(node)), node.padding_mode is PaddingMode.NEG_INF_PAD
    best = y = fold("maximum", where(exists, x, identity("maximum", x.kind)) if skips_padding else x, at, taps)
    if (
        skips_padding
        and x.is_float
        and any(max(pads) >= size for *pads, size in zip(node.pre_padding, node.post_padding, node.window, strict=True))
    ):
        lowest = -formats.largest(DataType.DOUBLE if x.kind == FLOAT64 else DataType.FLOAT)
        y = where(_covered(node, at[2:], image) > 0, best, lowest)
    share_loads(program, program.write(node.y, at, y), at[2:], node.window, node.stride, 12 if node.index else 1)
    if node.index:
        # The first tap that equals the maximum. Its position follows from its number.
        wins, count = x.eq(best) | x.ne(x), math.prod(node.window)
        rank = where(wins & exists if skips_padding else wins, number(flatten(taps, node.window), INT32), count)
        first = fold("minimum", rank, at, taps)
        kind = _position_kind(image)
        found = [number(start, kind) + tap for start, tap in zip(corner, _digits(first, node.window), strict=True)]
        is_real = every((each >= 0) & (each < extent) for each, extent in zip(found, image, strict=True))
        position = sum((each * math.prod(image[axis + 1 :]) for axis, each in enumerate(found[:-1])), found[-1])
        program.write(node.index, at, where(is_real & (first < count), position, -1))


def backward(program: Program, node: ResampleBwd) -> None:
    at, image = axes(node.dx.dims), node.dx.dims[2:]
    # The stride of a lone window means nothing, and a small one would have each element try every tap.
    along = zip(node.stride, node.window, node.dy.dims[2:], strict=True)
    strides = [stride if count > 1 else size for stride, size, count in along]
    coverings = [Covering(*axis) for axis in zip(at[2:], node.window, strides, node.pre_padding, strict=True)]
    turns = axes(covering.most for covering in coverings)
    windows = [covering.window(turn) for covering, turn in zip(coverings, turns, strict=True)]
    source, stored = [*at[:2], *windows], inside(windows, node.dy.dims[2:])
    covers = every(covering.exists(turn) for covering, turn in zip(coverings, turns, strict=True))
    dy = program.read(node.dy, source, stored).to(real_kind(node))
    if node.resample_mode is ResampleMode.MAXPOOL:
        assert node.index
        _check_index(program, node, node.index)
        kind = _position_kind(image)
        covers &= program.read(node.index, source, stored).to(kind).eq(number(flatten(at[2:], image), kind))
    else:
        dy = dy / _divisor(node, windows, image, dy.kind)
    total = program.fold("sum", where(covers, dy, 0), at, turns)
    share_loads(program, program.write(node.dx, at, total), at[2:], node.window, [1] * len(image))


def _check_index(program: Program, node: ResampleBwd, tensor: Tensor) -> None:
    at, image = axes(tensor.dims), node.dx.dims[2:]
    stored = program.read(tensor, at)
    index = stored.to(INT64)
    digits = _digits(stored.to(_position_kind(image)), image)
    offsets = [digit - number(start, digit.kind) for digit, start in zip(digits, _corner(node, at[2:]), strict=True)]
    in_window = every((offset >= 0) & (offset < size) for offset, size in zip(offsets, node.window, strict=True))
    valid = index.eq(const(-1, INT64).to(stored.kind)) | (index >= 0) & (index < math.prod(image)) & in_window
    program.check(~valid, at, f"{tensor} names an element outside its pooling window")


def _corner(node: ResampleFwd | ResampleBwd, windows: Coordinates) -> list[Index]:
    return [index * stride - pad for index, stride, pad in zip(windows, node.stride, node.pre_padding, strict=True)]


def _covered(node: ResampleFwd | ResampleBwd, windows: Coordinates, image: tuple[int, ...]) -> Expr:
    """How many elements of the image a window holds."""
    count = const(1, _position_kind(image))
    for corner, size, extent in zip(_corner(node, windows), node.window, image, strict=True):
        start = number(corner, count.kind)
        count *= maximum(minimum(start + size, extent) - maximum(start, 0), 0)
    return count


def _divisor(node: ResampleFwd | ResampleBwd, windows: Coordinates, image: tuple[int, ...], kind: str) -> Expr:
    if node.resample_mode is ResampleMode.AVGPOOL_INCLUDE_PADDING or not any(node.pre_padding + node.post_padding):
        return const(math.prod(node.window), kind)
    return maximum(_covered(node, windows, image), 1).to(kind)


def _position_kind(image: tuple[int, ...]) -> str:
    return INT32 if math.prod(image) < 2**30 else INT64


def _digits(position: Expr, dims: tuple[int, ...]) -> list[Expr]:
    return [position // math.prod(dims[axis + 1 :]) % extent for axis, extent in enumerate(dims)]
