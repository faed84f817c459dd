"""Every pointwise mode."""

import math
import operator
from collections.abc import Callable

from hipserve.engines.fusion.expr import FLOAT32, INT64, Expr, call, const, divide, maximum, minimum, number, where
from hipserve.engines.fusion.formats import truth
from hipserve.engines.fusion.lower.arithmetic import (
    exact_kind,
    exp,
    expm1,
    log1p,
    real_kind,
    rsqrt,
    sigmoid,
    sqrt,
    tanh,
)
from hipserve.engines.fusion.program import Program
from hipserve.engines.index import axes
from hipserve.graph import Pointwise
from hipserve.graph import PointwiseMode as Mode

_GELU_SCALE, _GELU_CUBIC = 2 * math.sqrt(2 / math.pi), 0.044715


def _is_rounded(node: Pointwise) -> bool:
    """A narrow result hides the last bits of a faster formula."""
    return node.out_0.data_type.is_float and node.out_0.data_type.bits == 16


def _or(value: float | None, default: float) -> float:
    return default if value is None else value


def _relu(node: Pointwise, x: Expr) -> Expr:
    low, slope = _or(node.relu_lower_clip, 0), _or(node.relu_lower_clip_slope, 0)
    clipped = x if node.relu_upper_clip is None else minimum(x, node.relu_upper_clip)
    if slope:
        return where(x <= low, (x - low) * slope + low, clipped)
    return maximum(x, low) if clipped is x else where(x <= low, low, clipped)


def _relu_backward(node: Pointwise, dy: Expr, x: Expr) -> Expr:
    slope = _or(node.relu_lower_clip_slope, 0)
    passed = dy if node.relu_upper_clip is None else where(x > node.relu_upper_clip, 0, dy)
    return where(x <= _or(node.relu_lower_clip, 0), dy * slope if slope else 0, passed)


def _divide(node: Pointwise, x: Expr, y: Expr) -> Expr:
    if not x.is_float:
        return where(y.eq(0), 0, x // where(y.eq(0), 1, y))
    return x / y if _is_rounded(node) else divide(x, y)


def _normal_cdf(node: Pointwise, x: Expr) -> Expr:
    if not _is_rounded(node) or x.kind != FLOAT32:
        return (call("erf", x * math.sqrt(0.5)) + 1) * 0.5
    # Abramowitz and Stegun, 7.1.26: within 1e-7, in half the instructions, and its exponential is the density's.
    t = 1 / (abs(x) * (0.3275911 * math.sqrt(0.5)) + 1)
    tail = t * (1.061405429 / 2)
    for coefficient in (-1.453152027, 1.421413741, -0.284496736, 0.254829592):
        tail = (tail + coefficient / 2) * t
    tail *= _bell(x)
    return where(x < 0, tail, 1 - tail)


def _bell(x: Expr) -> Expr:
    return call("exp2", x * x * (-0.5 * math.log2(math.e)))


def _gelu_gate(x: Expr) -> Expr:
    return sigmoid(x * (x * x * (_GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE))


def _gated_slope(gate: Expr, x_times_inner_slope: Expr) -> Expr:
    """The derivative of x * sigmoid(f(x)). Where the gate is flat, an infinite f'(x) adds nothing."""
    bend = gate * (1 - gate)
    return gate + where(bend.eq(0), 0, x_times_inner_slope * bend)


def _softplus(node: Pointwise, x: Expr) -> Expr:
    beta = _or(node.softplus_beta, 1)
    return where(x * beta > 20, x, log1p(exp(minimum(x * beta, 20))) * (1 / beta))


def _plain(function: Callable[..., Expr]) -> Callable[..., Expr]:
    return lambda _, *operands: function(*operands)


def _builtin(name: str) -> Callable[..., Expr]:
    return lambda _, x: call(name, x) if x.is_float else x


_EXACT: dict[Mode, Callable[..., Expr]] = {
    Mode.ABS: _plain(abs),
    Mode.NEG: _plain(operator.neg),
    Mode.CEIL: _builtin("ceil"),
    Mode.FLOOR: _builtin("floor"),
    Mode.ADD: _plain(operator.add),
    Mode.SUB: _plain(operator.sub),
    Mode.MUL: _plain(operator.mul),
    Mode.DIV: _divide,
    Mode.ADD_SQUARE: lambda _, x, y: x + y * y,
    Mode.MAX_OP: _plain(maximum),
    Mode.MIN_OP: _plain(minimum),
    Mode.CMP_EQ: _plain(Expr.eq),
    Mode.CMP_NEQ: _plain(Expr.ne),
    Mode.CMP_GE: _plain(operator.ge),
    Mode.CMP_GT: _plain(operator.gt),
    Mode.CMP_LE: _plain(operator.le),
    Mode.CMP_LT: _plain(operator.lt),
    Mode.RELU_FWD: _relu,
    Mode.RELU_BWD: _relu_backward,
}
_REAL: dict[Mode, Callable[..., Expr]] = {
    Mode.EXP: _plain(exp),
    Mode.LOG: _builtin("log"),
    Mode.SIN: _builtin("sin"),
    Mode.ERF: _builtin("erf"),
    Mode.TAN: lambda _, x: call("sin", x) / call("cos", x),
    Mode.SQRT: _plain(sqrt),
    Mode.RSQRT: _plain(rsqrt),
    Mode.RECIPROCAL: lambda node, x: _divide(node, const(1, x.kind), x),
    Mode.SIGMOID_FWD: _plain(sigmoid),
    Mode.SIGMOID_BWD: lambda _, dy, x: dy * sigmoid(abs(x)) * sigmoid(-abs(x)),
    Mode.TANH_FWD: _plain(tanh),
    Mode.TANH_BWD: lambda _, dy, x: dy * 4 * sigmoid(abs(x) * 2) * sigmoid(abs(x) * -2),
    Mode.ELU_FWD: lambda node, x: where(x > 0, x, expm1(x) * _or(node.elu_alpha, 1)),
    Mode.ELU_BWD: lambda node, dy, x: where(x > 0, dy, dy * exp(x) * _or(node.elu_alpha, 1)),
    Mode.SOFTPLUS_FWD: _softplus,
    Mode.SOFTPLUS_BWD: lambda node, dy, x: dy * sigmoid(x * _or(node.softplus_beta, 1)),
    Mode.SWISH_FWD: lambda node, x: x * sigmoid(x * _or(node.swish_beta, 1)),
    Mode.SWISH_BWD: lambda node, dy, x: (
        dy * _gated_slope(sigmoid(x * _or(node.swish_beta, 1)), x * _or(node.swish_beta, 1))
    ),
    Mode.GELU_FWD: lambda node, x: x * _normal_cdf(node, x),
    Mode.GELU_BWD: lambda node, dy, x: dy * (_normal_cdf(node, x) + x * _bell(x) * (1 / math.sqrt(2 * math.pi))),
    Mode.GELU_APPROX_TANH_FWD: lambda _, x: x * _gelu_gate(x),
    Mode.GELU_APPROX_TANH_BWD: lambda _, dy, x: (
        dy * _gated_slope(_gelu_gate(x), x * (x * x * (3 * _GELU_SCALE * _GELU_CUBIC) + _GELU_SCALE))
    ),
}
_LOGICAL: dict[Mode, Callable[..., Expr]] = {
    Mode.LOGICAL_AND: operator.and_,
    Mode.LOGICAL_OR: operator.or_,
    Mode.LOGICAL_NOT: operator.invert,
}


def pointwise(program: Program, node: Pointwise) -> None:
    at, mode = axes(node.out_0.dims), node.operation
    operands = [program.read(tensor, at) for tensor in (node.in_0, node.in_1, node.in_2) if tensor]
    if mode is Mode.GEN_INDEX:
        value = number(at[node.axis or 0])
    elif mode is Mode.IDENTITY:
        program.move(node.out_0, at, node.in_0, at)
        return
    elif mode is Mode.BINARY_SELECT:
        kind = real_kind(node) if operands[0].is_float or operands[1].is_float else INT64
        value = where(truth(operands[2]), operands[0].to(kind), operands[1])
    elif mode in _LOGICAL:
        value = _LOGICAL[mode](*map(truth, operands))
    else:
        kind = exact_kind(node) if _is_closed(node) else real_kind(node)
        value = (_EXACT | _REAL)[mode](node, *(operand.to(kind) for operand in operands))
    program.write(node.out_0, at, value)


def _is_closed(node: Pointwise) -> bool:
    """Whether integer operands give an integer."""
    if node.operation in (Mode.RELU_FWD, Mode.RELU_BWD):
        clips = (node.relu_lower_clip, node.relu_upper_clip, node.relu_lower_clip_slope)
        return all(clip is None or (float(clip).is_integer() and abs(clip) < 2**63) for clip in clips)
    return node.operation in _EXACT and not (node.operation is Mode.DIV and node.out_0.data_type.is_float)
