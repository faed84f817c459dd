"""How a product multiplies factors that are wider than 16 bits."""

from collections.abc import Sequence
from typing import Literal

from hipserve.engines.contract import ALLOW_TF32
from hipserve.engines.dataflow import Dataflow
from hipserve.graph import Node

Precision = Literal["tf32", "float64", "ieee"]


def precision(nodes: Sequence[Node], flow: Dataflow, is_float32: bool = True) -> Precision:
    """NVIDIA's only matrix cores that keep all of a float32's bits are those for float64. They beat plain arithmetic.

    Feeding them from a tensor of fewer than 32 bits compiles, but is unchecked on a GPU.
    """
    if is_float32 and flow.knob(ALLOW_TF32) and flow.target.has_tf32:
        return "tf32"
    is_wide = all(each.data_type.bits >= 32 for node in nodes for each in node.inputs if each.value is None)
    return "float64" if is_wide and flow.target.has_float64_cores else "ieee"
