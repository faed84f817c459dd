"""Reductions."""

from dataclasses import field

from hipserve.graph.enums import ReductionMode
from hipserve.graph.node import Node, Output
from hipserve.graph.tensor import Tensor


class Reduction(Node, wire="ReductionAttributes"):
    """Reduces every axis on which the output has extent 1 and the input has more. There must be one."""

    op = "reduction"

    mode: ReductionMode
    x: Tensor = field(metadata={"wire": "in_tensor_uid"})
    y: Output = field(metadata={"wire": "out_tensor_uid"})
    is_deterministic: bool = False

    @property
    def axes(self) -> tuple[int, ...]:
        return tuple(axis for axis, extent in enumerate(self.x.dims) if extent != self.y.dims[axis])

    def infer(self) -> None:
        self.suggests(self.y, None, self.x)
        self.has_rank(self.y, len(self.x.dims), len(self.x.dims))
        if not self.axes or any(self.y.dims[axis] != 1 for axis in self.axes):
            raise self.wrong_dims(self.y, f"it needs the input's, {list(self.x.dims)}, with one or more lowered to 1")

    def check(self) -> None:
        self.is_set("mode")
