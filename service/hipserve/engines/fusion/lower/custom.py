"""The hipserve.* ops."""

import math

from hipserve.engines.contract import Launch, Operand, Source
from hipserve.engines.fusion import grids
from hipserve.engines.fusion.expr import FLOAT32, FLOAT64, INT32, INT64, Expr, const, lookup, make, number, where
from hipserve.engines.fusion.launches import pointer_type
from hipserve.engines.fusion.lower.arithmetic import real_kind
from hipserve.engines.fusion.program import Coordinates, Program, buffer_of
from hipserve.engines.fusion.statement import Handwritten
from hipserve.engines.index import axes, flatten
from hipserve.engines.layout import dense, viewed
from hipserve.graph import Concat, DataType, Gather, Random, ScatterAdd, Tensor, View, row_major

_SUM_TYPES = {FLOAT32: DataType.FLOAT, FLOAT64: DataType.DOUBLE, INT64: DataType.INT64}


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


def _row(program: Program, tensor: Tensor, at: Coordinates, extent: int) -> Expr:
    """A negative index counts from the end."""
    index = program.read(tensor, at)
    is_signed, index = not index.kind.startswith("u"), index.to(INT64)
    index = where(index < 0, index + extent, index) if is_signed else index
    return program.checked(index, extent, at, f"{tensor} holds an index outside the axis of {extent} elements")


def gather(program: Program, node: Gather) -> None:
    at, extent, end = axes(node.y.dims), node.x.dims[node.axis], node.axis + len(node.index.dims)
    row = lookup(_row(program, node.index, at[node.axis : end], extent), extent)
    program.write(node.y, at, program.read(node.x, [*at[: node.axis], row, *at[end:]]))


def scatter_add(program: Program, node: ScatterAdd) -> None:
    """The operands are laid out as rows for a kernel in which each program owns some rows of the result."""
    data_type = _SUM_TYPES[real_kind(node) if node.updates.data_type.is_float else INT64]
    extent, leading = node.y.dims[node.axis], range(node.axis, node.axis + len(node.index.dims))
    rows, at = program.temporary(DataType.INT64, node.index.dims, row_major(node.index.dims)), axes(node.index.dims)
    program.write(rows, at, _row(program, node.index, at, extent))
    updates, is_copy = _as_rows(
        program, node.updates, leading, {data_type, DataType.HALF, DataType.BFLOAT16}, data_type
    )
    if is_copy:
        at = axes(updates.dims)
        program.write(updates, at, program.read(node.updates, at))
    sums, is_copy = _as_rows(program, node.y, range(node.axis, node.axis + 1), {data_type}, data_type)
    program.statements.append(_scatter_kernel(program, sums, updates, rows, extent))
    if is_copy:
        at = axes(sums.dims)
        program.write(node.y, at, program.read(sums, at))


def _as_rows(
    program: Program, tensor: Tensor, leading: range, usable: set[DataType], data_type: DataType
) -> tuple[Operand, bool]:
    """Memory in which the `leading` axes come first: the tensor's own if that will do, and otherwise a temporary."""
    order = [-axis if axis in leading else -axis - len(tensor.dims) for axis in range(len(tensor.dims))]
    if tensor.value is None and tensor.data_type in usable:
        own = program.operand(tensor)
        if own.strides == dense(tensor.dims, order) and not own.offset:
            return own, False
    return program.temporary(data_type, tensor.dims, order), True


def _scatter_kernel(program: Program, sums: Operand, updates: Operand, rows: Operand, extent: int) -> Handwritten:
    length = math.prod(sums.dims) // extent
    lanes = min(grids.power_of_two(length), 2048)
    strips = grids.ceil_div(length, lanes)
    owned = grids.ceil_div(extent, max(16 * program.target.processors // strips, 1))
    buffers = [buffer_of(operand) for operand in (sums, updates, rows)]
    constants = {"count": math.prod(rows.dims), "extent": extent, "length": length, "owned": owned, "lanes": lanes}
    text = "from hipserve_kernels.triton.scatter import scatter_add\n"
    source = Source("triton", "scatter_add", text, tuple(map(pointer_type, buffers)), 128, constants)
    launch = Launch(source, (strips * grids.ceil_div(extent, owned), 1, 1), [buffer.slot for buffer in buffers])
    return Handwritten(launch, buffers[0], buffers[1:])


def random(program: Program, node: Random) -> None:
    at = axes(node.y.dims)
    seed, position = program.read_along(node.seed), number(flatten(at, node.y.dims))
    value = make("philox", FLOAT32, seed, position, const(node.stream, INT64))
    if node.y.data_type is DataType.BFLOAT16:  # toward zero, so that it stays below 1
        value = (value.bits_as(INT32) & -(2**16)).bits_as(FLOAT32)
    elif node.y.data_type is DataType.HALF:
        value = (value.bits_as(INT32) & -(2**13)).bits_as(FLOAT32)
    program.write(node.y, at, value)
