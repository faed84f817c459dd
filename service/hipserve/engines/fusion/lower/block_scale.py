"""Block-scale quantization, both ways."""

import math

from hipserve.engines.fusion import formats
from hipserve.engines.fusion.expr import FLOAT32, Expr, below, call, const, divide, maximum, minimum, where
from hipserve.engines.fusion.lower.arithmetic import real_kind
from hipserve.engines.fusion.program import Coordinates, Program
from hipserve.engines.index import axes
from hipserve.graph import BlockScaleDequantize, BlockScaleQuantize, DataType

_UNSIGNED = {8: "uint8", 16: "uint16", 32: "uint32", 64: "uint64"}


def dequantized(program: Program, node: BlockScaleDequantize, at: Coordinates) -> Expr:
    kind = real_kind(node)
    scale = program.read(node.scale, [index // block for index, block in zip(at, node.blocks, strict=True)]).to(kind)
    return program.read(node.x, at).to(kind) * (call("exp2", -scale) if node.is_negative_scale else scale)


def dequantize(program: Program, node: BlockScaleDequantize) -> None:
    at = axes(node.y.dims)
    program.write(node.y, at, dequantized(program, node, at))


def quantize(program: Program, node: BlockScaleQuantize) -> None:
    axis, kind, blocks = node.block_axis, real_kind(node), axes(node.scale.dims)
    (within,) = axes([min(node.block_size, node.x.dims[axis])])
    at = [index * node.block_size + within if each == axis else index for each, index in enumerate(blocks)]
    exists, limit = below(at[axis], node.x.dims[axis]), formats.largest(node.y.data_type)
    x = program.read(node.x, at, exists).to(kind)
    peak = program.reduce("maximum", abs(x), blocks, [within])
    program.check(~(peak < math.inf), blocks, f"{node.x} holds NaN or infinity, which cannot be quantized")
    scale = program.keep(_round_up(program, divide(peak, limit), node.scale.data_type), blocks)
    program.write(node.scale, blocks, scale)
    if node.scale.data_type is DataType.FP8_E8M0:
        scaled = x * program.keep(divide(const(1, kind), scale), blocks)  # exact for a power of two
    else:
        scaled = where(scale.eq(0), 0, divide(x, scale))
    if not formats.is_small_float(node.y.data_type):  # those saturate as they convert
        scaled = minimum(maximum(scaled, -limit - (not node.y.data_type.is_float)), limit)
    program.write(node.y, at, scaled if node.y.data_type.is_float else _nearest_even(scaled), exists)


def _round_up(program: Program, value: Expr, data_type: DataType) -> Expr:
    """To the least value of the type that is not below it, or to the type's largest."""
    value = minimum(value, formats.largest(data_type)) if data_type.bits <= 16 else value
    code = formats.encode(value, data_type, program.target)
    nearest = formats.decode(code, data_type, program.target).to(value.kind)
    if data_type is DataType.FP8_E8M0 or code.kind == value.kind:
        return nearest
    above = (code.bits_as(_UNSIGNED[max(data_type.bits, 8)]) + 1).bits_as(code.kind)
    return where(nearest < value, formats.decode(above, data_type, program.target).to(value.kind), nearest)


def _nearest_even(x: Expr) -> Expr:
    magic = 2.0**23 if x.kind == FLOAT32 else 2.0**52
    rounded = where(abs(x) < magic, abs(x) + magic - magic, abs(x))
    return where(x < 0, -rounded, rounded)
