"""Element-wise ops."""

import math
from functools import partial
from typing import Any

import torch

from hipserve.graph import Pointwise
from hipserve.torch.lowering.indexing import take
from hipserve.torch.lowering.normalization import normalized_again
from hipserve.torch.lowering.table import Call, Refusal, lowers
from hipserve.torch.values import Operand, Value, cast, constant, expand, full, made_by, pointwise, reshape, where, wide

_SAME_NAME = "abs ceil erf exp floor log neg reciprocal rsqrt sin sqrt tan mul logical_and logical_or logical_not"
_MODES = {name: name.upper() for name in _SAME_NAME.split()} | {
    **{name: f"{name.upper()}_FWD" for name in ("relu", "sigmoid", "tanh")},
    "maximum": "MAX_OP",
    "minimum": "MIN_OP",
    "clamp_min": "MAX_OP",
    "clamp_max": "MIN_OP",
    "silu": "SWISH_FWD",
}
_COMPARISONS = {name: f"CMP_{name.upper()}" for name in ("eq", "ge", "gt", "le", "lt")} | {"ne": "CMP_NEQ"}
_ON_BOOLEANS = {
    "bitwise_and": "LOGICAL_AND",
    "bitwise_or": "LOGICAL_OR",
    "bitwise_not": "LOGICAL_NOT",
    "bitwise_xor": "CMP_NEQ",
}
_GELU = {"none": "GELU", "tanh": "GELU_APPROX_TANH"}


def _one_node(mode: str, call: Call, *operands: Operand) -> Value:
    return pointwise(mode, *operands, dtype=call.dtype)


def _compare(mode: str, call: Call, *operands: Operand) -> Value:
    """PyTorch first rounds both sides to their common type, so a bfloat16 can equal 0.1."""
    kinds: Any = [torch.empty(x.dims, dtype=x.dtype, device="meta") if isinstance(x, Value) else x for x in operands]
    if not (common := torch.result_type(*kinds)).is_floating_point:
        return pointwise(mode, *operands)
    return pointwise(mode, *(cast(x, common) if isinstance(x, Value) else full((), x, common) for x in operands))


def _bitwise(mode: str, call: Call, *operands: Operand) -> Value:
    if call.dtype is not torch.bool:
        raise Refusal(f"it is lowered for booleans, not for {call.dtype}")
    return pointwise(mode, *operands)


def _scaled(mode: str, call: Call, x: Operand, y: Operand, alpha: float = 1) -> Value:
    return pointwise(mode, x, y if alpha == 1 else y * alpha, dtype=call.dtype)


for _name, _mode in _MODES.items():
    lowers(_name)(partial(_one_node, _mode))
for _name, _mode in _COMPARISONS.items():
    lowers(_name)(partial(_compare, _mode))
for _name, _mode in _ON_BOOLEANS.items():
    lowers(_name)(partial(_bitwise, _mode))
lowers("add")(partial(_scaled, "ADD"))
lowers("sub")(partial(_scaled, "SUB"))


@lowers("clone", "_to_copy")
def same(call: Call, x: Value, **_: Any) -> Value:
    return x


@lowers("copy")
def copy(call: Call, x: Value, source: Operand, non_blocking: bool = False) -> Value:
    return expand(cast(source, call.dtype), call.dims) if isinstance(source, Value) else full(x.dims, source, x.dtype)


@lowers("where")
def select(call: Call, condition: Value, yes: Operand, no: Operand) -> Value:
    return where(condition, yes, no, call.dtype)


@lowers("masked_fill")
def masked_fill(call: Call, x: Value, mask: Value, number: Operand) -> Value:
    return where(mask, number if isinstance(number, Value) else full((), number, x.dtype), x, call.dtype)


@lowers("div")
def divide(call: Call, x: Operand, y: Operand, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None:
        return pointwise("DIV", x, y, dtype=call.dtype)
    if call.dtype.is_floating_point:
        raise Refusal(f"rounding_mode={rounding_mode!r} is lowered for integers only")
    quotient = pointwise("DIV", x, y, dtype=call.dtype)  # toward zero
    rest = x - quotient * y
    return quotient if rounding_mode == "trunc" else quotient - (rest.ne(0) & (rest < 0).ne(y < 0))


@lowers("floor_divide")
def floor_divide(call: Call, x: Operand, y: Operand) -> Value:
    return divide(call, x, y, "floor")


@lowers("remainder")
def remainder(call: Call, x: Operand, y: Operand) -> Value:
    return x - divide(call, x, y, "floor") * y


@lowers("clamp")
def clamp(call: Call, x: Value, min: Operand | None = None, max: Operand | None = None) -> Value:
    x = x if min is None else pointwise("MAX_OP", x, min, dtype=call.dtype)
    return x if max is None else pointwise("MIN_OP", x, max, dtype=call.dtype)


@lowers("threshold_backward")
def threshold_backward(call: Call, gradient: Value, x: Value, threshold: float) -> Value:
    if not threshold and (relu := made_by(x, Pointwise, operation="RELU_FWD")):
        x = normalized_again(relu["in_0"]) or x
    return pointwise("RELU_BWD", gradient, x, dtype=call.dtype, relu_lower_clip=threshold or None)


@lowers("silu_backward")
def silu_backward(call: Call, gradient: Value, x: Value) -> Value:
    return pointwise("SWISH_BWD", gradient, normalized_again(x) or x, dtype=call.dtype)


@lowers("gelu")
def gelu(call: Call, x: Value, approximate: str = "none") -> Value:
    return pointwise(f"{_GELU[approximate]}_FWD", x, dtype=call.dtype)


@lowers("gelu_backward")
def gelu_backward(call: Call, gradient: Value, x: Value, approximate: str = "none") -> Value:
    return pointwise(f"{_GELU[approximate]}_BWD", gradient, x, dtype=call.dtype)


@lowers("pow")
def power(call: Call, x: Operand, y: Operand) -> Value:
    if not isinstance(x, Value):
        if x <= 0:
            raise Refusal(f"its base is {x}; it must be positive")
        assert isinstance(y, Value)
        if x != 2 and not call.dtype.is_floating_point:
            raise Refusal(f"integer powers are lowered for the base 2, not {x}; make the base a float")
        if x not in (2, 10):
            return pointwise("EXP", y * math.log(x))
        y = cast(y, wide(call.dtype) if call.dtype.is_floating_point else torch.float32)
        whole, exact = _whole_power(x, y)
        return exact * pointwise("EXP", (y - whole) * math.log(x))
    x = cast(x, wide(call.dtype))
    if isinstance(y, Value):
        return _power_of_tensors(x, y)
    if y < 0:
        return pointwise("RSQRT", x) if y == -0.5 else 1 / power(call, x, -y)
    if y == 0:
        return full(x.dims, 1, x.dtype)
    if y == 1:
        return x
    if not float(y).is_integer():
        return pointwise("SQRT", x) if y == 0.5 else pointwise("EXP", pointwise("LOG", x) * y)
    root = power(call, x, y // 2)
    return root * root * x if y % 2 else root * root


def _whole_power(base: float, exponent: Value) -> tuple[Value, Value]:
    """The nearest whole exponent, or 0 out of range, and its power from a table: EXP and LOG would not be exact."""
    most = int(-math.log(torch.finfo(exponent.dtype).tiny, base))
    table = constant(torch.tensor([float(base) ** each for each in range(-most, most + 1)], dtype=exponent.dtype))
    whole = where(pointwise("ABS", exponent) <= most, pointwise("FLOOR", exponent + 0.5), 0)
    return whole, reshape(take(table, cast(whole + most, torch.int32)), whole.dims)


def _power_of_tensors(x: Value, y: Value) -> Value:
    if not x.dtype.is_floating_point:
        raise Refusal("its base and its exponent are both tensors of integers")
    y = cast(y, x.dtype)
    base, is_fraction = pointwise("ABS", x), pointwise("FLOOR", y).ne(y)
    is_one = y.eq(0) | x.eq(1) | base.eq(1) & y.eq(y)
    size = where(is_one, 1.0, pointwise("EXP", y * pointwise("LOG", base)))
    is_negative = (x < 0) | (1 / x < 0)  # also -0
    signed = where(is_negative & where(is_fraction, False, _is_odd(y)), pointwise("NEG", size), size)
    return where(is_fraction & (x < 0) & (x > -math.inf), math.nan, signed)


def _is_odd(whole: Value) -> Value:
    return (pointwise("FLOOR", whole * 0.5) * 2).ne(whole)


@lowers("round")
def nearest(call: Call, x: Value, decimals: int = 0) -> Value:
    """A tie goes to the even side."""
    if not x.dtype.is_floating_point:
        return x
    scale = 10.0 ** abs(decimals)
    x = x * scale if decimals > 0 else x / scale
    below = pointwise("FLOOR", x)
    rest = x - below
    rounded = where((rest > 0.5) | rest.eq(0.5) & _is_odd(below), below + 1, below)
    return rounded / scale if decimals > 0 else rounded * scale


@lowers("trunc")
def toward_zero(call: Call, x: Value) -> Value:
    return where(x < 0, pointwise("CEIL", x), pointwise("FLOOR", x)) if x.dtype.is_floating_point else x


def _logarithm(base: int, call: Call, x: Value) -> Value:
    """Exact at the powers of its base, as its floor or ceiling is often taken."""
    x = cast(x, wide(call.dtype))
    whole, exact = _whole_power(base, pointwise("LOG", x) / math.log(base))
    return whole + pointwise("LOG", x / exact) / math.log(base)


lowers("log2")(partial(_logarithm, 2))
lowers("log10")(partial(_logarithm, 10))


@lowers("exp2")
def power_of_two(call: Call, x: Value) -> Value:
    return power(call, 2, x)


@lowers("cosh")
def cosh(call: Call, x: Value) -> Value:
    """The exponential of the whole of x would overflow before its half does."""
    root = pointwise("EXP", pointwise("ABS", x * 0.5))
    return root * 0.5 * root + 0.5 / (root * root)


@lowers("sinh")
def sinh(call: Call, x: Value) -> Value:
    return pointwise("TANH_FWD", x * 1.0) * cosh(call, x)


@lowers("cos")
def cosine(call: Call, x: Value) -> Value:
    """Halving is exact, where adding a quarter turn would round a large angle."""
    sine = pointwise("SIN", x * 0.5)
    return 1 - sine * sine * 2


@lowers("log1p")
def log1p(call: Call, x: Value) -> Value:
    """The quotient undoes the rounding of 1 + x."""
    rounded = x + 1.0
    return where(rounded.eq(1) | x.eq(math.inf), x, pointwise("LOG", rounded) * (x / (rounded - 1)))


@lowers("expm1")
def expm1(call: Call, x: Value) -> Value:
    return pointwise("TANH_FWD", x * 0.5) * (pointwise("EXP", x * 1.0) + 1)


@lowers("sign", "sgn")
def sign(call: Call, x: Value) -> Value:
    return pointwise("SUB", x > 0, x < 0, dtype=torch.int32)


@lowers("isnan")
def is_nan(call: Call, x: Value) -> Value:
    return x.ne(x)
