"""The pointwise modes. A backward mode takes the gradient first and the forward input second."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy import ndarray

from hipserve_kernels.numpy.chunks import apply, store

TANH_SCALE, TANH_CUBIC = math.sqrt(2 / math.pi), 0.044715


def erf(x: ndarray) -> ndarray:
    from scipy import special  # large, and most graphs never need it

    return special.erf(x)


def normal_cdf(x: ndarray) -> ndarray:
    return 0.5 + 0.5 * erf(x * math.sqrt(0.5))


def sigmoid(x: ndarray) -> ndarray:
    return 1 / (1 + np.exp(-x))


def sigmoid_slope(x: ndarray) -> ndarray:
    small = np.exp(-np.abs(x))
    return small / np.square(1 + small)


def tanh_gelu_logit(x: ndarray) -> ndarray:
    """`(1 + tanh(u)) / 2` is `sigmoid(2 * u)`, which does not cancel."""
    return 2 * TANH_SCALE * x * (1 + TANH_CUBIC * x * x)


def tanh_gelu_backward(dy: ndarray, x: ndarray) -> ndarray:
    x = np.clip(x, -30, 30)  # the slope is 0 or 1 out there, and the cube would overflow
    logit = tanh_gelu_logit(x)
    return dy * (sigmoid(logit) + x * sigmoid_slope(logit) * (2 * TANH_SCALE) * (1 + 3 * TANH_CUBIC * x * x))


def divide(x: ndarray, y: ndarray) -> ndarray:
    return x / y if x.dtype.kind == "f" else (x - np.fmod(x, y)) // y  # NumPy's division by zero gives 0


def relu(x: ndarray, relu_lower_clip: float, relu_upper_clip: float | None, relu_lower_clip_slope: float) -> ndarray:
    low, slope = x.dtype.type(relu_lower_clip), x.dtype.type(relu_lower_clip_slope)
    above = x if relu_upper_clip is None else np.minimum(x, x.dtype.type(relu_upper_clip))
    if not slope and (relu_upper_clip is None or relu_upper_clip >= low):
        return np.maximum(above, low)
    return np.where(x <= low, low + slope * (x - low) if slope else low, above)


def relu_backward(
    dy: ndarray, x: ndarray, relu_lower_clip: float, relu_upper_clip: float | None, relu_lower_clip_slope: float
) -> ndarray:
    low, slope = x.dtype.type(relu_lower_clip), x.dtype.type(relu_lower_clip_slope)
    above = dy if relu_upper_clip is None else np.where(x > x.dtype.type(relu_upper_clip), 0, dy)
    return np.where(x <= low, dy * slope if slope else 0, above)


def softplus(x: ndarray, softplus_beta: float) -> ndarray:
    return np.where(softplus_beta * x > 20, x, np.log1p(np.exp(softplus_beta * x)) / softplus_beta)


def swish_backward(dy: ndarray, x: ndarray, swish_beta: float) -> ndarray:
    return dy * (sigmoid(swish_beta * x) + swish_beta * x * sigmoid_slope(swish_beta * x))


MODES: dict[str, Callable[..., Any]] = {
    "ABS": np.abs,
    "ADD": np.add,
    "ADD_SQUARE": lambda x, y: x + y * y,
    "BINARY_SELECT": lambda x, y, mask: np.where(mask != 0, x, y),
    "CEIL": lambda x: np.ceil(x) if x.dtype.kind == "f" else x,
    "CMP_EQ": np.equal,
    "CMP_GE": np.greater_equal,
    "CMP_GT": np.greater,
    "CMP_LE": np.less_equal,
    "CMP_LT": np.less,
    "CMP_NEQ": np.not_equal,
    "DIV": divide,
    "ELU_BWD": lambda dy, x, elu_alpha: np.where(x > 0, dy, dy * elu_alpha * np.exp(x)),
    "ELU_FWD": lambda x, elu_alpha: np.where(x > 0, x, elu_alpha * np.expm1(x)),
    "ERF": erf,
    "EXP": np.exp,
    "FLOOR": lambda x: np.floor(x) if x.dtype.kind == "f" else x,
    "GELU_APPROX_TANH_BWD": tanh_gelu_backward,
    "GELU_APPROX_TANH_FWD": lambda x: x * sigmoid(tanh_gelu_logit(x)),
    "GELU_BWD": lambda dy, x: dy * (normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)),
    "GELU_FWD": lambda x: x * normal_cdf(x),
    "LOG": np.log,
    "LOGICAL_AND": np.logical_and,
    "LOGICAL_NOT": np.logical_not,
    "LOGICAL_OR": np.logical_or,
    "MAX_OP": np.maximum,
    "MIN_OP": np.minimum,
    "MUL": np.multiply,
    "NEG": np.negative,
    "RECIPROCAL": np.reciprocal,
    "RELU_BWD": relu_backward,
    "RELU_FWD": relu,
    "RSQRT": lambda x: 1 / np.sqrt(x),
    "SIGMOID_BWD": lambda dy, x: dy * sigmoid_slope(x),
    "SIGMOID_FWD": sigmoid,
    "SIN": np.sin,
    "SOFTPLUS_BWD": lambda dy, x, softplus_beta: dy * sigmoid(softplus_beta * x),
    "SOFTPLUS_FWD": softplus,
    "SQRT": np.sqrt,
    "SUB": np.subtract,
    "SWISH_BWD": swish_backward,
    "SWISH_FWD": lambda x, swish_beta: x * sigmoid(swish_beta * x),
    "TAN": np.tan,
    "TANH_BWD": lambda dy, x: dy * 4 * sigmoid_slope(2 * x),
    "TANH_FWD": np.tanh,
}

# The attributes that each family of modes takes, with their defaults.
DEFAULTS: dict[str, dict[str, float | None]] = {
    "RELU": {"relu_lower_clip": 0, "relu_upper_clip": None, "relu_lower_clip_slope": 0},
    "ELU": {"elu_alpha": 1},
    "SOFTPLUS": {"softplus_beta": 1},
    "SWISH": {"swish_beta": 1},
}


def pointwise(
    operation: str,
    in_0: ndarray,
    out_0: ndarray,
    dtype: np.dtype,
    in_1: ndarray | None = None,
    in_2: ndarray | None = None,
    **attributes: Any,
) -> None:
    if operation == "IDENTITY":
        return store(out_0, in_0)
    if operation == "GEN_INDEX":
        axis = attributes["axis"]
        return store(out_0, np.arange(out_0.shape[axis]).reshape(-1, *[1] * (out_0.ndim - 1 - axis)))
    function, arrays = MODES[operation], [array for array in (in_0, in_1, in_2) if array is not None]
    direct = out_0.dtype == dtype == in_0.dtype == arrays[-1].dtype
    if direct and isinstance(function, np.ufunc):
        function(*arrays, out=out_0)
    elif direct and operation == "RELU_FWD" and dtype.kind == "f" and attributes.keys().isdisjoint(DEFAULTS["RELU"]):
        in_0.clip(0.0, np.inf, out=out_0)  # twice as fast as `np.maximum` with a scalar
    else:
        defaults = DEFAULTS.get(operation.partition("_")[0], {})
        settings = {name: attributes.get(name, value) for name, value in defaults.items()}
        apply(partial(function, **settings), out_0, *arrays, dtype=dtype)
