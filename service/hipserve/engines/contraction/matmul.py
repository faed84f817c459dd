"""Batched matmul, with block-scaled operands dequantized as they are loaded."""

from collections.abc import Mapping

from hipserve.engines.contraction.product import Axes, Multiplier, factor_kind
from hipserve.engines.fusion.expr import Expr
from hipserve.engines.fusion.formats import decode, encode
from hipserve.engines.fusion.lower.block_scale import dequantized
from hipserve.engines.fusion.program import Coordinates
from hipserve.engines.index import axes
from hipserve.graph import BlockScaleDequantize, DataType, Matmul, Tensor


def matmul(multiplier: Multiplier, node: Matmul, prologues: Mapping[Tensor, BlockScaleDequantize]) -> None:
    program, (*batch, row, column), (inner,) = multiplier.program, axes(node.c.dims), axes(node.a.dims[-1:])

    def factor(tensor: Tensor, matrix: Coordinates) -> Expr:
        pairs = zip(batch, node.c.dims, tensor.dims, strict=False)
        at = [*(index // (extent // own) for index, extent, own in pairs), *matrix]
        if tensor not in prologues:
            return program.read(tensor, at)
        code = encode(dequantized(program, prologues[tensor], at), tensor.data_type, program.target)
        return decode(code, tensor.data_type, program.target)

    def exact_type(tensor: Tensor) -> DataType:
        """A small float times a power of two fits bfloat16."""
        source = prologues.get(tensor)
        is_shifted = source and source.x.data_type.bits <= 8 and source.scale.data_type is DataType.FP8_E8M0
        fits = source and is_shifted and not source.is_negative_scale and tensor.data_type is DataType.FLOAT
        return DataType.BFLOAT16 if fits else tensor.data_type

    left, right = factor(node.a, [row, inner]), factor(node.b, [inner, column])
    # Batch axes that only one factor has make its matrix larger, so the other is loaded once for them all.
    shared = [
        index for index in batch if not index.vars.isdisjoint(left.vars) and not index.vars.isdisjoint(right.vars)
    ]
    of_right = [index for index in batch if index not in shared and not index.vars.isdisjoint(right.vars)]
    of_left = [index for index in batch if index not in shared + of_right]
    kind = factor_kind(node, [exact_type(node.a), exact_type(node.b)])
    total = multiplier.sum(left, right, kind, Axes(shared, [*of_left, row], [*of_right, column], [inner]))
    program.write(node.c, [*batch, row, column], total)
