"""How far an output may lie from the reference.

Integers and booleans must be equal, and NaN and infinities must be in the same places. A finite float may be off by
one step of its own type, plus the rounding noise of all that led to it, relative to itself and to the data's scale.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from hipserve.engines.numpy import compute_type
from hipserve.graph import (
    BatchnormBackward,
    Concat,
    DataType,
    Gather,
    Graph,
    LayernormBackward,
    Node,
    Pointwise,
    Random,
    ResampleFwd,
    ResampleMode,
    RMSNormBackward,
    Sdpa,
    SdpaBackward,
    Tensor,
    View,
)

Arrays = Mapping[str, np.ndarray]
EXACT = (View, Concat, Gather, Random)
CANCELLING = (BatchnormBackward, LayernormBackward, RMSNormBackward, SdpaBackward)
FEW = 16  # elements, too few to show the data's scale


@dataclass(frozen=True)
class Mismatch:
    output: str
    error: float  # as a multiple of the tolerance
    detail: str

    def __str__(self) -> str:
        return f"{self.output}: {self.detail}"


def compare(graph: Graph, expected: Arrays, actual: Arrays) -> list[Mismatch]:
    """The outputs that are out of tolerance."""
    return [finding for finding in _findings(graph, expected, actual) if finding.error > 1]


def error(graph: Graph, expected: Arrays, actual: Arrays) -> float:
    """The worst error of any element as a multiple of its tolerance, so up to 1 passes."""
    return max((finding.error for finding in _findings(graph, expected, actual)), default=0.0)


def _findings(graph: Graph, expected: Arrays, actual: Arrays) -> Iterator[Mismatch]:
    noise = _noise(graph)
    writer = {tensor: node for node in graph.nodes for tensor in node.outputs}
    scales = {tensor: _scale(expected[graph.label(tensor)]) for tensor in graph.outputs}
    for tensor in graph.outputs:
        label = graph.label(tensor)
        wanted, found = np.asarray(expected[label]), actual.get(label)
        if found is None or np.shape(found) != wanted.shape:
            what = "is missing" if found is None else f"has the shape {np.shape(found)}"
            yield Mismatch(label, math.inf, f"{what}; the reference has the shape {wanted.shape}")
            continue
        found, scale = np.asarray(found), scales[tensor]
        if tensor.size < FEW:
            scale = max(scale, 1)
        if isinstance(writer[tensor], CANCELLING):  # one gradient may vanish while its terms do not
            scale = max(scale, min(1, max(scales.get(other, 0) for other in writer[tensor].outputs)))
        if tensor.data_type.is_float:
            # Under a mask, some rows of attention's results are far larger than the rest.
            rows = _row_scales(wanted) if isinstance(writer[tensor], Sdpa | SdpaBackward) and wanted.ndim == 4 else 0
            errors = _float_errors(wanted, found, tensor.data_type, noise[tensor], np.maximum(scale, rows))
        else:
            errors = np.where(wanted == found, 0, math.inf)
        at = tuple(map(int, np.unravel_index(errors.argmax(), errors.shape)))
        detail = f"{np.sum(errors > 1)} of {errors.size} elements are off; at {at}, {found[at]} should be {wanted[at]}"
        yield Mismatch(label, float(errors[at]), detail)


@np.errstate(all="ignore")
def _float_errors(
    wanted: np.ndarray, found: np.ndarray, data_type: DataType, noise: float, scale: np.ndarray
) -> np.ndarray:
    wanted, found = wanted.astype(np.float64), found.astype(np.float64)
    same = (wanted == found) | (np.isnan(wanted) & np.isnan(found))
    smallest = float(ml_dtypes.finfo(data_type.numpy).smallest_subnormal)
    step = np.maximum(np.abs(wanted) * _epsilon(data_type), smallest)
    # A step of a tiny type is a large error. Only the few values next to a rounding boundary may take one.
    if data_type.bits <= 8 and np.sum(~same) > 1 + same.size * (0.01 + 4 * noise / _epsilon(data_type)):
        step = np.zeros_like(step)
    tolerance = step + noise * (np.abs(wanted) + scale) if noise else np.zeros_like(step)
    errors = np.abs(found - wanted) / tolerance
    return np.where(same, 0, np.where(np.isnan(errors), math.inf, errors))


def _scale(values: np.ndarray) -> float:
    """A typical magnitude, which a few huge values do not sway."""
    sample = np.ravel(values)[:: 1 + np.size(values) // 2**20].astype(np.float64)
    sizes = np.abs(sample[np.isfinite(sample) & (sample != 0)])
    return float(np.quantile(sizes, 0.75, method="lower")) if sizes.size else 0.0


def _row_scales(values: np.ndarray) -> np.ndarray:
    return np.abs(np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)).mean(-1, keepdims=True)


def _epsilon(data_type: DataType) -> float:
    return float(ml_dtypes.finfo(data_type.numpy).eps)


def _noise(graph: Graph) -> dict[Tensor, float]:
    """The relative error of each tensor before it is rounded to its type. Along a path, errors add as variances do."""
    noise: dict[Tensor, float] = {}
    for node in graph.ordered:
        # A fused kernel may skip the rounding of a half or bfloat16 tensor, or round the other way.
        inherited = [
            math.hypot(noise[tensor], 2 * _epsilon(tensor.data_type) if _is_half(tensor) else 0)
            for tensor in node.inputs
            if tensor in noise
        ]
        noise |= dict.fromkeys(node.outputs, math.hypot(max(inherited, default=0), _own_noise(node)))
    return noise


def _own_noise(node: Node) -> float:
    computed_in = compute_type(node)
    selects = isinstance(node, ResampleFwd) and node.resample_mode is ResampleMode.MAXPOOL
    if selects or isinstance(node, EXACT) or computed_in == "int64":
        return 0
    terms = 0 if isinstance(node, Pointwise) else min(max(tensor.size for tensor in node.inputs), 2**16)
    noise = float(np.finfo(computed_in).eps) * (32 + 4 * math.sqrt(terms))
    if isinstance(node, Sdpa | SdpaBackward) and node.q.data_type.is_float and node.q.data_type.bits <= 16:
        # The weights are rounded to the operands' type for their product with V.
        noise += _epsilon(node.q.data_type) * (2 if _is_half(node.q) else 1)
    return noise


def _is_half(tensor: Tensor) -> bool:
    return tensor.data_type in (DataType.HALF, DataType.BFLOAT16)
