"""Batch, layer and RMS normalization, both ways. They differ in their axes, and RMS in having no mean."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from hipserve_kernels.numpy.chunks import apply, scalar, store, total

DEFAULT_EPSILON = 1e-5
ZERO = np.zeros(())


def reduced(x: ndarray, axes: Sequence[int]) -> list[int]:
    return [1 if axis in axes else extent for axis, extent in enumerate(x.shape)]


def only(x: ndarray, axes: Sequence[int]) -> list[int]:
    return [extent if axis in axes else 1 for axis, extent in enumerate(x.shape)]


def moments(x: ndarray, dims: Sequence[int], dtype: np.dtype, centered: bool = True) -> tuple[ndarray, ndarray]:
    """The mean and the biased variance, in two passes."""
    count = x.size // math.prod(dims)
    mean = total(np.asarray, dims, x, dtype=dtype) / count if centered else ZERO
    return mean, total(lambda x, mean: np.square(x - mean), dims, x, mean, dtype=dtype) / count


def normalize(
    y: ndarray, x: ndarray, mean: ndarray, inverse: ndarray, scale: ndarray, bias: ndarray, dtype: np.dtype
) -> None:
    apply(lambda x, m, inverse, s, b: (x - m) * inverse * s + b, y, x, mean, inverse, scale, bias, dtype=dtype)


def save(out: ndarray | None, values: ndarray) -> None:
    """Store statistics or sums, whose tensor may have more or fewer axes of extent 1."""
    if out is not None:
        store(out, values.reshape(out.shape))


def batchnorm_inference(
    x: ndarray,
    mean: ndarray,
    inv_variance: ndarray,
    scale: ndarray,
    bias: ndarray,
    y: ndarray,
    dtype: np.dtype,
    **_: Any,
) -> None:
    normalize(y, x, mean, inv_variance, scale, bias, dtype)


def batchnorm_inference_variance(variance: ndarray, epsilon: ndarray, **fields: Any) -> None:
    batchnorm_inference(inv_variance=(variance.astype(np.float64) + scalar(epsilon)) ** -0.5, **fields)


def batchnorm(
    x: ndarray,
    scale: ndarray,
    bias: ndarray,
    epsilon: ndarray,
    y: ndarray,
    dtype: np.dtype,
    mean: ndarray | None = None,
    inv_variance: ndarray | None = None,
    momentum: ndarray | None = None,
    **running: ndarray,
) -> None:
    center, variance = moments(x, only(x, [1]), dtype)
    inverse = (variance + scalar(epsilon)) ** -0.5
    batchnorm_inference(x, center, inverse, scale, bias, y, dtype)
    save(mean, center)
    save(inv_variance, inverse)
    count, rate = x.size // center.size, scalar(momentum)
    current = {"mean": center, "variance": variance * count / max(count - 1, 1)}
    updated = {  # all reads come first, since the update may be in place
        name: (1 - rate) * running[f"prev_running_{name}"].astype(np.float64).ravel() + rate * values.ravel()
        for name, values in current.items()
        if f"next_running_{name}" in running
    }
    for name, values in updated.items():
        save(running[f"next_running_{name}"], values)


def layernorm(
    x: ndarray,
    scale: ndarray,
    epsilon: ndarray,
    y: ndarray,
    axes: Sequence[int],
    dtype: np.dtype,
    bias: ndarray | None = None,
    mean: ndarray | None = None,
    inv_variance: ndarray | None = None,
    centered: bool = True,
    **_: Any,
) -> None:
    center, variance = moments(x, reduced(x, axes), dtype, centered)
    inverse = (variance + scalar(epsilon)) ** -0.5
    bias = ZERO if bias is None else bias.reshape(only(x, axes))
    normalize(y, x, center, inverse, scale.reshape(only(x, axes)), bias, dtype)
    save(mean, center)
    save(inv_variance, inverse)


def rmsnorm(inv_rms: ndarray | None = None, **fields: Any) -> None:
    layernorm(inv_variance=inv_rms, centered=False, **fields)


def gradients(
    statistics: Sequence[int],
    parameters: Sequence[int],
    dy: ndarray,
    x: ndarray,
    scale: ndarray,
    dx: ndarray,
    dscale: ndarray,
    dtype: np.dtype,
    dbias: ndarray | None = None,
    mean: ndarray | None = None,
    inv_variance: ndarray | None = None,
    epsilon: ndarray | None = None,
    centered: bool = True,
    **_: Any,
) -> None:
    """The backward pass of a normalization whose statistics and parameters have these dims."""
    if inv_variance is None:
        mean, variance = moments(x, statistics, dtype)
        inv_variance = (variance + scalar(epsilon, DEFAULT_EPSILON)) ** -0.5
    mean = ZERO if mean is None else mean.reshape(statistics)
    inverse, scale = inv_variance.reshape(statistics), scale.reshape(parameters)
    count = x.size // inverse.size

    def weighted(x: ndarray, mean: ndarray, inverse: ndarray, dy: ndarray, scale: Any = 1) -> ndarray:
        return (x - mean) * inverse * dy * scale

    def gradient(x: ndarray, mean: ndarray, inverse: ndarray, dy: ndarray, *others: ndarray) -> ndarray:
        scale, shift, stretch = others
        return inverse * (dy * scale - shift - (x - mean) * inverse * stretch)

    shift = total(np.multiply, statistics, dy, scale, dtype=dtype) / count if centered else ZERO
    stretch = total(weighted, statistics, x, mean, inverse, dy, scale, dtype=dtype) / count
    apply(gradient, dx, x, mean, inverse, dy, scale, shift, stretch, dtype=dtype)
    save(dscale, total(weighted, parameters, x, mean, inverse, dy, dtype=dtype))
    if dbias is not None:
        save(dbias, total(np.asarray, parameters, dy, dtype=dtype))


def batchnorm_backward(x: ndarray, **fields: Any) -> None:
    gradients(only(x, [1]), only(x, [1]), x=x, **fields)


def layernorm_backward(x: ndarray, axes: Sequence[int], **fields: Any) -> None:
    gradients(reduced(x, axes), only(x, axes), x=x, **fields)


def rmsnorm_backward(inv_rms: ndarray, **fields: Any) -> None:
    layernorm_backward(inv_variance=inv_rms, centered=False, **fields)
