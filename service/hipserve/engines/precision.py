"""How a product multiplies factors that are wider than 16 bits."""

from typing import Literal

from hipserve.engines.contract import ALLOW_TF32
from hipserve.engines.dataflow import Dataflow

Precision = Literal["tf32", "float64", "ieee"]


def precision(flow: Dataflow, is_float32: bool = True) -> Precision:
    """NVIDIA's only matrix cores that keep all of a float32's bits are those for float64. They beat plain sums."""
    if is_float32 and flow.knob(ALLOW_TF32) and flow.target.has_tf32:
        return "tf32"
    return "float64" if flow.target.has_float64_cores else "ieee"
