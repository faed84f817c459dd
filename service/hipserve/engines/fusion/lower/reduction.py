"""The nine reduction modes."""

import math

from hipserve.engines.fusion.expr import divide, where
from hipserve.engines.fusion.lower.arithmetic import exact_kind, real_kind, sqrt
from hipserve.engines.fusion.program import Program
from hipserve.engines.index import ZERO, axes
from hipserve.graph import Reduction
from hipserve.graph import ReductionMode as Mode

_HOW = {
    Mode.MUL: "product",
    Mode.MUL_NO_ZEROS: "product",
    Mode.MIN_OP: "minimum",
    Mode.MAX_OP: "maximum",
    Mode.AMAX: "maximum",
}


def reduction(program: Program, node: Reduction) -> None:
    at, mode = axes(node.x.dims), node.mode
    is_real = mode is Mode.NORM2 or (mode is Mode.AVG and node.y.data_type.is_float)
    x = program.read(node.x, at).to(real_kind(node) if is_real else exact_kind(node))
    if mode in (Mode.AMAX, Mode.NORM1):
        x = abs(x)
    elif mode is Mode.NORM2:
        x *= x
    elif mode is Mode.MUL_NO_ZEROS:
        x = where(x.eq(0), 1, x)
    y = program.reduce(_HOW.get(mode, "sum"), x, at, [at[axis] for axis in node.axes])
    if mode is Mode.AVG:
        count = math.prod(node.x.dims[axis] for axis in node.axes)
        y = divide(y, count) if y.is_float else y // count
    kept = [ZERO if axis in node.axes else index for axis, index in enumerate(at)]
    program.write(node.y, kept, sqrt(y) if mode is Mode.NORM2 else y)
