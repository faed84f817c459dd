"""Element-wise ops."""

from dataclasses import field
from itertools import zip_longest
from math import isnan

from hipserve.errors import InvalidGraph
from hipserve.graph.data_type import DataType
from hipserve.graph.enums import PointwiseMode
from hipserve.graph.node import Node, Output
from hipserve.graph.tensor import Tensor

_BOOLEAN = {mode for mode in PointwiseMode if mode.name.startswith(("CMP_", "LOGICAL_"))}
_ARITHMETIC = {PointwiseMode[name] for name in ("ADD", "ADD_SQUARE", "SUB", "MUL", "DIV", "MIN_OP", "MAX_OP")}
_BINARY = _ARITHMETIC | _BOOLEAN | {mode for mode in PointwiseMode if mode.name.endswith("_BWD")}

ARITY = {mode: 2 if mode in _BINARY else 1 for mode in PointwiseMode if mode}
ARITY |= {PointwiseMode.LOGICAL_NOT: 1, PointwiseMode.BINARY_SELECT: 3}


class Pointwise(Node, wire="PointwiseAttributes"):
    """Applies `operation` to inputs that broadcast, from the right, to the output's dims.

    Backward modes take the gradient as `in_0` and the forward input as `in_1`. `binary_select` has its mask last.
    """

    operation: PointwiseMode
    relu_lower_clip: float | None = None
    relu_upper_clip: float | None = None
    relu_lower_clip_slope: float | None = None
    axis: int | None = field(default=None, metadata={"wire": "axis_tensor_uid"})
    in_0: Tensor
    in_1: Tensor | None = None
    in_2: Tensor | None = None
    out_0: Output
    swish_beta: float | None = None
    elu_alpha: float | None = None
    softplus_beta: float | None = None

    @property
    def op(self) -> str:  # type: ignore[override]
        return self.operation.name.lower() if self.operation else "pointwise"

    def infer(self) -> None:
        if self.out_0.inferred:
            columns = zip_longest(*(reversed(tensor.dims) for tensor in self.inputs), fillvalue=1)
            dims = tuple(map(max, columns))[::-1]
            main = next((tensor for tensor in self.inputs if tensor.dims == dims), None)
            self.suggests(self.out_0, dims, main, DataType.BOOLEAN if self.operation in _BOOLEAN else None)
        for tensor in (self.in_0, self.in_1, self.in_2):
            self.broadcasts(tensor, self.out_0.dims)

    def check(self) -> None:
        self.is_set("operation")
        operands, arity = ("in_0", "in_1", "in_2"), ARITY[self.operation]
        self.needs("this operation", *operands[:arity])
        self.excludes("this operation", *operands[arity:])
        if self.operation is PointwiseMode.GEN_INDEX:
            self.needs("this operation", "axis")
            self.has_dims(self.out_0, self.in_0.dims)
            self.has_rank(self.in_0, 1)
            self.in_range("axis", 0, len(self.in_0.dims) - 1)
        for name, value in vars(self).items():
            if isinstance(value, float) and isnan(value):
                raise InvalidGraph(f"{name} is NaN; give a number or leave it unset")
        if self.softplus_beta == 0 and self.operation is PointwiseMode.SOFTPLUS_FWD:
            raise InvalidGraph("softplus_beta is 0, and softplus divides by it; the default is 1")
