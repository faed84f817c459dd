"""The hipserve.* ops that take no index."""

from hipserve.engines.fusion.expr import FLOAT32, INT32, INT64, const, make, number
from hipserve.engines.fusion.program import Program
from hipserve.engines.index import axes, flatten
from hipserve.engines.layout import viewed
from hipserve.graph import Concat, DataType, Random, View


def view(program: Program, node: View) -> None:
    at = axes(node.y.dims)
    program.write(node.y, at, program.read(node.x, viewed(node, at)))


def concat(program: Program, node: Concat) -> None:
    start = 0
    for x in node.xs:
        at = axes(x.dims)
        program.write(
            node.y, [index + start * (axis == node.axis) for axis, index in enumerate(at)], program.read(x, at)
        )
        start += x.dims[node.axis]


def random(program: Program, node: Random) -> None:
    at = axes(node.y.dims)
    seed, position = program.read_along(node.seed), number(flatten(at, node.y.dims))
    value = make("philox", FLOAT32, seed, position, const(node.stream, INT64))
    if node.y.data_type is DataType.BFLOAT16:  # toward zero, so that it stays below 1
        value = (value.bits_as(INT32) & -(2**16)).bits_as(FLOAT32)
    elif node.y.data_type is DataType.HALF:
        value = (value.bits_as(INT32) & -(2**13)).bits_as(FLOAT32)
    program.write(node.y, at, value)
