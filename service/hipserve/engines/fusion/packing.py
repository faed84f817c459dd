"""Types under eight bits, packed from the lowest bit up."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

from hipserve.engines.contract import Operand
from hipserve.engines.fusion.expr import INT32, Buffer, Expr, at_least, below, const, inside, load, number, where
from hipserve.engines.fusion.formats import BYTE
from hipserve.engines.fusion.statement import Statement, Store
from hipserve.engines.index import ZERO, Index, Var, variables


def unpack(operand: Operand, address: Index) -> Expr:
    bits, buffer = operand.data_type.bits, Buffer(operand.slot, BYTE)
    byte, shift = address * bits // 8, address * bits % 8
    code = load(buffer, byte).to(INT32)
    if 8 % bits:
        code |= load(buffer, byte + 1, at_least(shift, 9 - bits)).to(INT32) << 8
    return (code >> number(shift, INT32) & (2**bits - 1)).to(BYTE)


def can_pack(operand: Operand) -> bool:
    """Whether each axis steps over all the smaller ones, so that a position tells its element."""
    return all(inner * extent <= outer for (outer, _, _), (inner, extent, _) in pairwise(_nested(operand)))


def pack(operand: Operand, code_at: Callable[[Sequence[Index], Expr], Expr]) -> Statement:
    """Each byte gathers the two elements that reach into it. Bits in a layout's gaps stay as they are."""
    bits, buffer, byte = operand.data_type.bits, Buffer(operand.slot, BYTE), Var(operand.slot.nbytes).index
    has_gaps = -(-bits * _count(operand) // 8) < operand.slot.nbytes
    first, shift = byte * 8 // bits, number(byte * 8 % bits, INT32)
    old = load(buffer, byte).to(INT32) << shift if has_gaps else const(0, INT32)
    merged = const(0, INT32)
    for element in range(2):
        at, rest = [ZERO] * len(operand.dims), first + element
        for stride, _, axis in _nested(operand):
            at[axis], rest = rest // stride, rest % stride
        exists = inside(at, operand.dims) & below(rest, 1)
        code = where(exists, code_at(at, exists).to(INT32), old >> element * bits)
        merged |= (code & (2**bits - 1)) << element * bits
    return Statement(Store(buffer, byte, (merged >> shift).to(BYTE)), variables([byte]))


def _nested(operand: Operand) -> list[tuple[int, int, int]]:
    """(stride, extent, axis) of the axes that move, outermost first."""
    along = zip(operand.strides, operand.dims, range(len(operand.dims)), strict=True)
    return sorted(((stride, extent, axis) for stride, extent, axis in along if stride and extent > 1), reverse=True)


def _count(operand: Operand) -> int:
    return math.prod(extent for _, extent, _ in _nested(operand))
