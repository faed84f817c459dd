"""The hipserve.* ops that take no index."""

import itertools

from hipserve.engines.fusion.expr import FLOAT32, INT32, INT64, below, const, inside, make, number, where
from hipserve.engines.fusion.program import Coordinates, Program
from hipserve.engines.index import Index, axes, flatten
from hipserve.engines.layout import viewed
from hipserve.graph import Concat, DataType, Random, View

_MOST_SELECTED = 4


def view(program: Program, node: View) -> None:
    at = axes(node.y.dims)
    program.move(node.y, at, node.x, viewed(node, at))


def concat(program: Program, node: Concat) -> None:
    """A few pieces make one formula, which fuses like any other. Many, or any that it would clamp, are moved singly."""
    starts = [0, *itertools.accumulate(x.dims[node.axis] for x in node.xs)]

    def moved(at: Coordinates, by: int) -> list[Index]:
        return [index + by * (axis == node.axis) for axis, index in enumerate(at)]

    are_alike = all(x.value is None and x.data_type is node.y.data_type for x in node.xs)
    if len(node.xs) > _MOST_SELECTED or not are_alike or node.y.data_type is DataType.FP8_E5M2:
        for x, start in zip(node.xs, starts, strict=False):
            at = axes(x.dims)
            program.move(node.y, moved(at, start), x, at)
        return
    at, value = axes(node.y.dims), None
    for x, start in zip(node.xs, starts, strict=False):
        own = moved(at, -start)
        piece = program.read(x, own, inside(own, x.dims))
        value = where(below(at[node.axis], start), value, piece) if value else piece
    assert value
    program.write(node.y, at, value)


def random(program: Program, node: Random) -> None:
    at = axes(node.y.dims)
    seed, position = program.read_along(node.seed), number(flatten(at, node.y.dims))
    value = make("philox", FLOAT32, seed, position, const(node.stream, INT64))
    if node.y.data_type is DataType.BFLOAT16:  # toward zero, so that it stays below 1
        value = (value.bits_as(INT32) & -(2**16)).bits_as(FLOAT32)
    elif node.y.data_type is DataType.HALF:
        value = (value.bits_as(INT32) & -(2**13)).bits_as(FLOAT32)
    program.write(node.y, at, value)
