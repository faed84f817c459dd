"""Batched matmul, with block-scaled operands dequantized as they are loaded."""

from collections.abc import Mapping

from hipserve.engines.contraction.factors import Axes
from hipserve.engines.contraction.product import Multiplier, factor_kind
from hipserve.engines.contraction.staging import can_copy, has_vectors, vector, whole_vectors
from hipserve.engines.fusion.expr import Expr, below, masked
from hipserve.engines.fusion.formats import decode, encode
from hipserve.engines.fusion.lower.block_scale import dequantized
from hipserve.engines.fusion.program import Program
from hipserve.engines.index import axes
from hipserve.graph import BlockScaleDequantize, DataType, Matmul, Tensor, row_major

_REUSE_WORTH_A_COPY = 128


def matmul(multiplier: Multiplier, node: Matmul, prologues: Mapping[Tensor, BlockScaleDequantize]) -> None:
    program, (*batch, row, column), depth = multiplier.program, axes(node.c.dims), node.a.dims[-1]
    sides = ((node.a, node.c.dims[-1]), (node.b, node.c.dims[-2]))
    copied = [
        tensor for tensor, reuse in sides if tensor not in prologues and _is_worth_copying(program, tensor, reuse)
    ]
    (inner,) = axes([max((whole_vectors(depth, tensor) for tensor in copied), default=depth)])

    def factor(tensor: Tensor, summed: int) -> Expr:
        """`summed` is the position of the summed axis among the last two."""
        pairs = zip(batch, node.c.dims, tensor.dims, strict=False)
        at = [*(index // (extent // own) for index, extent, own in pairs), *((inner, column), (row, inner))[summed]]
        if tensor in copied:
            dims, order = list(tensor.dims), list(row_major(tensor.dims))
            dims[summed - 2], order[summed - 2] = inner.high + 1, 0
            return program.read(program.copy(tensor, order, dims), at)
        if tensor not in prologues:
            return program.read(tensor, at, below(inner, depth))
        code = encode(dequantized(program, prologues[tensor], at), tensor.data_type, program.target)
        return masked(decode(code, tensor.data_type, program.target), below(inner, depth))

    left, right = factor(node.a, 1), factor(node.b, 0)
    # Batch axes that only one factor has make its matrix larger, so the other is loaded once for them all.
    shared = [index for index in batch if index.vars & left.vars and index.vars & right.vars]
    of_right = [index for index in batch if index not in shared and index.vars & right.vars]
    of_left = [index for index in batch if index not in shared + of_right]
    kind = factor_kind(node, [_exact_type(tensor, prologues.get(tensor)) for tensor in (node.a, node.b)])
    total = multiplier.sum(left, right, kind, Axes(shared, [*of_left, row], [*of_right, column], [inner]))
    program.write(node.c, [*batch, row, column], total)


def _is_worth_copying(program: Program, tensor: Tensor, reuse: int) -> bool:
    if not can_copy(program, tensor) or vector(tensor) <= 4 or min(reuse, *tensor.dims[-2:]) < _REUSE_WORTH_A_COPY:
        return False
    return not any(has_vectors(program, tensor, len(tensor.dims) - last) for last in (1, 2))


def _exact_type(tensor: Tensor, source: BlockScaleDequantize | None) -> DataType:
    """A small float times a power of two fits bfloat16."""
    if source is None or source.is_negative_scale or tensor.data_type is not DataType.FLOAT:
        return tensor.data_type
    is_shifted = source.x.data_type.bits <= 8 and source.scale.data_type is DataType.FP8_E8M0
    return DataType.BFLOAT16 if is_shifted else tensor.data_type
