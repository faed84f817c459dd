"""The choices that tuning tries for a step."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Style:
    work: float = 1  # scales the elements that a thread holds
    warps: float = 1  # scales the warps of a program
    unroll: int = 8  # the most neighbouring windows that a thread computes
    waves: int = 4  # programs for each processor, where a reduction is split
    stages: int = 3  # loads in flight in a reduction's loop
    held: int = 32768  # the most elements of a row, over all its loads, that stay in registers between passes
    rank: int = 0  # of a matrix product's tiles, in the model's order
    other_epilogue: bool = False  # in the product's kernel if the model would keep it apart, and the reverse
    frugal: bool = False  # it saves scratch memory at any cost: no sum is split, and no operand is copied


DEFAULT, FRUGAL = Style(), Style(frugal=True)
MEMORY_STYLES = (
    DEFAULT,
    Style(work=2, unroll=4, waves=2),
    Style(work=0.5, unroll=16, waves=8),
    Style(warps=2, unroll=16, waves=2),
    Style(warps=0.5, unroll=2, waves=8, stages=1),
    Style(work=2, waves=6, stages=1, held=0),
    Style(work=2, warps=0.5, unroll=1),
    Style(unroll=4, waves=2, stages=4),
)
# A product's step has memory-bound kernels too, and a depthwise convolution has no others.
PRODUCT_STYLES = (
    *(replace(style, rank=rank) for rank, style in enumerate(MEMORY_STYLES)),
    Style(other_epilogue=True),
)
