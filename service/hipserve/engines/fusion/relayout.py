"""Copies between a request's row-major tensor and the layout that the graph gives it."""

from dataclasses import replace

from hipserve.engines.contract import Check, Launch, Operand, Slot
from hipserve.engines.fusion import packing
from hipserve.engines.fusion.expr import INT64, TRUE, Buffer, load, lookup, number, where
from hipserve.engines.fusion.launches import launches
from hipserve.engines.fusion.program import Program, address
from hipserve.engines.fusion.statement import Statement, Store
from hipserve.engines.fusion.style import DEFAULT
from hipserve.engines.index import ZERO, axes, flatten, variables
from hipserve.target import Target


def relayout(
    operand: Operand, to_layout: bool, row_major: Slot, ragged: tuple[Operand, int] | None, check: Check, target: Target
) -> Launch:
    program, bits = Program(target, DEFAULT), operand.data_type.bits
    kind = f"uint{max(bits, 8)}"
    laid_out, staged = Buffer(operand.slot, kind), Buffer(row_major, kind)
    moves = [stride or not to_layout or (ragged and not axis) for axis, stride in enumerate(operand.strides)]
    at = [index if move else ZERO for index, move in zip(axes(operand.dims), moves, strict=True)]
    place, exists, position = address(operand, at), TRUE, flatten(at, operand.dims)
    if ragged:
        offsets, multiplier = ragged
        size = operand.slot.nbytes * 8 // bits
        start, end = (program.read(offsets, [at[0] + n, ZERO, ZERO, ZERO]).to(INT64) for n in range(2))
        valid = (start >= 0) & (start <= end) & (end <= size // multiplier)
        program.check(~valid, at, check.message)
        within = address(replace(operand, strides=(0, *operand.strides[1:])), at)
        exists = valid & (number(within) < (end - start) * multiplier)
        place = within + lookup(where(valid, start * multiplier, 0), size + 1)
    if bits < 8 and to_layout:
        statement = packing.pack(operand, lambda at, mask: load(staged, flatten(at, operand.dims), mask))
    elif to_layout:
        statement = Statement(Store(laid_out, place, load(staged, position), exists), variables(at))
    else:
        value = packing.unpack(operand, place) if bits < 8 else load(laid_out, place, exists)
        statement = Statement(Store(staged, position, value), variables(at))
    program.statements.append(statement)
    (launch,) = launches(program, lambda _: True)
    return launch
