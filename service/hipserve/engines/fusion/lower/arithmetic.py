"""The type that a node computes in, and the functions that Triton lacks."""

import math

from hipserve.engines.fusion.expr import FLOAT32, FLOAT64, INT64, Expr, call, where
from hipserve.graph import DataType, Node


def real_kind(node: Node) -> str:
    """A float64 scalar among the inputs does not widen a node."""
    types = {tensor.data_type for tensor in (*(each for each in node.inputs if each.size > 1), *node.outputs)}
    return FLOAT64 if DataType.DOUBLE in {node.compute_data_type, *types} else FLOAT32


def exact_kind(node: Node) -> str:
    """For an op that is closed over the integers."""
    return real_kind(node) if any(tensor.data_type.is_float for tensor in node.inputs) else INT64


def sqrt(x: Expr) -> Expr:
    return call("sqrt_rn" if x.kind == FLOAT32 else "sqrt", x)


def rsqrt(x: Expr) -> Expr:
    return call("rsqrt", x) if x.kind == FLOAT32 else 1 / sqrt(x)


def exp(x: Expr) -> Expr:
    return call("exp", x)


def sigmoid(x: Expr) -> Expr:
    return 1 / (1 + exp(-x))


def expm1(x: Expr) -> Expr:
    """Its series near zero, where exp(x) - 1 would cancel."""
    terms = 7 if x.kind == FLOAT32 else 14
    series = x * (1 / math.factorial(terms))
    for power in range(terms - 1, 0, -1):
        series = (series + 1 / math.factorial(power)) * x
    return where(abs(x) < 0.35, series, exp(x) - 1)


def log1p(x: Expr) -> Expr:
    """For finite x >= 0. The quotient undoes the rounding of 1 + x."""
    rounded = 1 + x
    return where(rounded.eq(1), x, call("log", rounded) * (x / (rounded - 1)))


def tanh(x: Expr) -> Expr:
    decay = expm1(abs(x) * -2)
    magnitude = abs(decay / (decay + 2))
    return where(x < 0, -magnitude, magnitude)
