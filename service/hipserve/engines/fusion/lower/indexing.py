"""Gather, and its gradient. That one sorts its updates by destination, so it needs no atomics."""

import math
from dataclasses import replace

from hipserve.engines.contract import Launch, Operand, Source
from hipserve.engines.fusion.expr import FLOAT32, FLOAT64, INT32, INT64, Expr, lookup, number, where
from hipserve.engines.fusion.grids import ceil_div, power_of_two
from hipserve.engines.fusion.launches import pointer_type
from hipserve.engines.fusion.lower import sorting
from hipserve.engines.fusion.lower.arithmetic import real_kind
from hipserve.engines.fusion.program import Coordinates, Program, buffer_of
from hipserve.engines.fusion.statement import Handwritten
from hipserve.engines.index import Index, axes, flatten
from hipserve.engines.layout import dense
from hipserve.graph import DataType, Gather, ScatterAdd, Tensor

_TYPES = {FLOAT32: DataType.FLOAT, FLOAT64: DataType.DOUBLE, INT32: DataType.INT32, INT64: DataType.INT64}
_QUICKER_THAN_SORTING = 2**16  # terms for each processor, where every row of the result looks at every update
_THREADS, _TILE = 128, 1024


def _row(program: Program, tensor: Tensor, at: Coordinates, extent: int) -> Expr:
    """A negative index counts from the end."""
    index = program.read(tensor, at)
    is_signed, index = not index.kind.startswith("u"), index.to(INT64)
    index = where(index < 0, index + extent, index) if is_signed else index
    return program.checked(index, extent, at, f"{tensor} holds an index outside the axis of {extent} elements")


def gather(program: Program, node: Gather) -> None:
    at, extent, end = axes(node.y.dims), node.x.dims[node.axis], node.axis + len(node.index.dims)
    row = lookup(_row(program, node.index, at[node.axis : end], extent), extent)
    program.move(node.y, at, node.x, [*at[: node.axis], row, *at[end:]])


def scatter_add(program: Program, node: ScatterAdd) -> None:
    kind = real_kind(node) if node.updates.data_type.is_float else INT64
    at, over, extent = axes(node.y.dims), axes(node.index.dims), node.y.dims[node.axis]
    row = _row(program, node.index, over, extent)
    if extent <= 2 or extent * node.updates.size <= _QUICKER_THAN_SORTING * program.target.processors:
        update = program.read(node.updates, [*at[: node.axis], *over, *at[node.axis + 1 :]]).to(kind)
        program.write(node.y, at, program.reduce("sum", where(row.eq(number(at[node.axis])), update, 0), at, over))
        return
    count, position = node.index.size, flatten(over, node.index.dims)
    is_narrow = (extent + 4) * count < 2**31  # the sort's searches use the keys' type, and reach a few counts further
    keys = program.temporary(_TYPES[INT32 if is_narrow else INT64], [count], [1])
    program.write(keys, [position], row * count + number(position))
    _add_sorted(program, node, sorting.sort(program, keys), kind)


def _add_sorted(program: Program, node: ScatterAdd, keys: Operand, kind: str) -> None:
    """A key is its update's destination times the number of updates, plus its position among them."""
    count, extent = node.index.size, node.y.dims[node.axis]
    updates, is_copy = _as_rows(program, node.updates, node.axis, len(node.index.dims), kind)
    if is_copy:
        at = axes(updates.dims)
        program.write(updates, at, program.read(node.updates, at))
    length = node.updates.size // count
    updates = replace(updates, dims=(count, length), strides=(length, 1))
    starts, (row,) = program.temporary(keys.data_type, [extent + 1], [1]), axes([extent + 1])
    program.write(starts, [row], sorting.count_below(program, keys, number(row * count, buffer_of(keys).kind)))
    chunk = ceil_div(math.isqrt(count), 2)
    chunk_sums = _chunk_sums(program, updates, keys, chunk, kind)
    sums, is_copy = _as_rows(program, node.y, node.axis, 1, kind)

    lanes = min(power_of_two(length), _TILE)
    tile = min(_TILE // lanes, power_of_two(extent)), lanes
    buffers = [buffer_of(operand) for operand in (sums, updates, keys, starts, chunk_sums)]
    constants = {"count": count, "extent": extent, "length": length, "chunk": chunk, "tile": tile}
    text = "from hipserve_kernels.triton.segments import segment_sums\n"
    source = Source("triton", "segment_sums", text, tuple(map(pointer_type, buffers)), _THREADS, constants)
    launch = Launch(
        source, (ceil_div(extent, tile[0]) * ceil_div(length, lanes), 1, 1), [each.slot for each in buffers]
    )
    program.statements.append(Handwritten(launch, buffers[0], buffers[1:]))
    if is_copy:
        at = axes(sums.dims)
        program.write(node.y, at, program.read(sums, at))


def _chunk_sums(program: Program, updates: Operand, keys: Operand, chunk: int, kind: str) -> Operand:
    """The sum of each `chunk` sorted updates, if they have one destination. The others are not even read."""
    count, length = updates.dims
    sums = program.temporary(_TYPES[kind], [count // chunk, length], [length, 1])
    which, column, member = axes([*sums.dims, chunk])

    def key(offset: Index | int) -> Expr:
        return program.read(keys, [which * chunk + offset])

    is_whole = (key(0) // count).eq(key(chunk - 1) // count)
    update = program.read(updates, [lookup(key(member) % count, count), column], is_whole).to(kind)
    program.write(sums, [which, column], program.reduce("sum", update, [which, column], [member]))
    return sums


def _as_rows(program: Program, tensor: Tensor, axis: int, rank: int, kind: str) -> tuple[Operand, bool]:
    """Memory in which `rank` axes from `axis` come first: the tensor's own if that will do, or else a temporary."""
    order = [-each - len(tensor.dims) * (not axis <= each < axis + rank) for each in range(len(tensor.dims))]
    is_half = kind == FLOAT32 and tensor.data_type in (DataType.HALF, DataType.BFLOAT16)
    data_type = tensor.data_type if is_half else _TYPES[kind]
    if tensor.value is None and tensor.data_type is data_type:
        own = program.operand(tensor)
        if own.strides == dense(tensor.dims, order) and not own.offset:
            return own, False
    return program.temporary(data_type, tensor.dims, order), True
