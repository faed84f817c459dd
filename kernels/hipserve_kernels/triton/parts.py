"""What generated kernels call."""

import triton
import triton.language as tl


@triton.jit
def sum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a + b


@triton.jit
def product(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return a * b


@triton.jit
def maximum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def minimum(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.minimum(a, b, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def sums_to_nan(tile: tl.tensor) -> tl.tensor:
    total = tl.sum(tl.sum(tile, 1), 0)
    return total != total


@triton.jit
def load_down(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    """With each warp laid down a column of the tile."""
    return tl.load(pointers.T, tl.broadcast_to(mask, pointers.shape).T, 0).T


@triton.jit
def store_down(pointers: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    tl.store(pointers.T, tl.broadcast_to(value, pointers.shape).T, tl.broadcast_to(mask, pointers.shape).T)


@triton.jit
def philox(seed: tl.tensor, position: tl.tensor, stream: tl.tensor) -> tl.tensor:
    """Uniform in [0, 1), with 24 random bits."""
    low, high = position.to(tl.uint32), (position >> 32).to(tl.uint32)
    word, _, _, _ = tl.philox(seed, low, high, low * 0 + stream.to(tl.uint32), low * 0)
    return (word.to(tl.uint32) >> 8).to(tl.float32) * 2.0**-24


@triton.jit
def columns(tile: tl.tensor, start: tl.constexpr, width: tl.constexpr) -> tl.tensor:
    """Some of a tile's columns, found by halving it."""
    half: tl.constexpr = tile.shape[1] // 2
    if half < width:
        return tile
    else:
        left, right = tl.split(tl.permute(tl.reshape(tile, (tile.shape[0], 2, half)), (0, 2, 1)))
        return columns(left, start, width) if half > start else columns(right, -half + start, width)
