"""The builder's method for each pointwise mode."""

from typing import Any, Protocol

from hipserve.graph.builder import Builder, Operand
from hipserve.graph.enums import PointwiseMode as Mode
from hipserve.graph.ops.pointwise import Pointwise
from hipserve.graph.tensor import Tensor


class _Method(Protocol):
    def __call__(self, *inputs: Operand, **fields: Any) -> Tensor: ...


def _method(mode: Mode) -> _Method:
    def method(self: "PointwiseMethods", *inputs: Operand, **fields: Any) -> Tensor:
        return self.pointwise(mode, *inputs, **fields)

    vars(method)["mode"] = mode  # for the page of ops
    return method  # type: ignore[return-value]


class PointwiseMethods(Builder):
    def pointwise(self, mode: Mode | str, *inputs: Operand, **fields: Any) -> Tensor:
        """Backward modes take the gradient, then the forward input. `binary_select` takes its mask last."""
        if any(isinstance(x, Tensor) and x.data_type.is_float for x in inputs):
            inputs = tuple(float(x) if type(x) is int else x for x in inputs)
        operands: dict[str, Any] = {f"in_{position}": x for position, x in enumerate(inputs)}
        return self.add_node(Pointwise, operation=mode, **operands, **fields).out_0

    abs = _method(Mode.ABS)
    add = _method(Mode.ADD)
    add_square = _method(Mode.ADD_SQUARE)
    binary_select = _method(Mode.BINARY_SELECT)
    ceil = _method(Mode.CEIL)
    cmp_eq = _method(Mode.CMP_EQ)
    cmp_ge = _method(Mode.CMP_GE)
    cmp_gt = _method(Mode.CMP_GT)
    cmp_le = _method(Mode.CMP_LE)
    cmp_lt = _method(Mode.CMP_LT)
    cmp_neq = _method(Mode.CMP_NEQ)
    div = _method(Mode.DIV)
    elu_backward = _method(Mode.ELU_BWD)
    elu = _method(Mode.ELU_FWD)
    erf = _method(Mode.ERF)
    exp = _method(Mode.EXP)
    floor = _method(Mode.FLOOR)
    gelu_approx_tanh_backward = _method(Mode.GELU_APPROX_TANH_BWD)
    gelu_approx_tanh = _method(Mode.GELU_APPROX_TANH_FWD)
    gelu_backward = _method(Mode.GELU_BWD)
    gelu = _method(Mode.GELU_FWD)
    gen_index = _method(Mode.GEN_INDEX)
    identity = _method(Mode.IDENTITY)
    log = _method(Mode.LOG)
    logical_and = _method(Mode.LOGICAL_AND)
    logical_not = _method(Mode.LOGICAL_NOT)
    logical_or = _method(Mode.LOGICAL_OR)
    max = _method(Mode.MAX_OP)
    min = _method(Mode.MIN_OP)
    mul = _method(Mode.MUL)
    neg = _method(Mode.NEG)
    reciprocal = _method(Mode.RECIPROCAL)
    relu_backward = _method(Mode.RELU_BWD)
    relu = _method(Mode.RELU_FWD)
    rsqrt = _method(Mode.RSQRT)
    sigmoid_backward = _method(Mode.SIGMOID_BWD)
    sigmoid = _method(Mode.SIGMOID_FWD)
    sin = _method(Mode.SIN)
    softplus_backward = _method(Mode.SOFTPLUS_BWD)
    softplus = _method(Mode.SOFTPLUS_FWD)
    sqrt = _method(Mode.SQRT)
    sub = _method(Mode.SUB)
    swish_backward = _method(Mode.SWISH_BWD)
    swish = _method(Mode.SWISH_FWD)
    tan = _method(Mode.TAN)
    tanh_backward = _method(Mode.TANH_BWD)
    tanh = _method(Mode.TANH_FWD)
