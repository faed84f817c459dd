import numpy as np

from hipserve.graph import DataType, PointwiseMode
from hipserve.graph.ops.pointwise import ARITY
from hipserve_kernels.numpy.convert import limits
from tests.cases.case import FLOATS, Case

MODES = [mode for mode in PointwiseMode if mode]
CLOSED = (
    "ABS ADD ADD_SQUARE BINARY_SELECT CEIL DIV FLOOR GEN_INDEX IDENTITY MAX_OP MIN_OP MUL NEG RELU_BWD RELU_FWD SUB"
)
INTEGER_MODES = [mode for mode in MODES if mode.name in CLOSED.split() or mode.name.startswith(("CMP", "LOGICAL"))]
INTEGERS = ["int8", "uint8", "int32", "int64"]
TYPES = [data_type for data_type in DataType if data_type]
ATTRIBUTES = {
    "RELU": {"relu_lower_clip": -0.5, "relu_upper_clip": 0.75, "relu_lower_clip_slope": 0.125},
    "ELU": {"elu_alpha": 0.7},
    "SOFTPLUS": {"softplus_beta": 15},
    "SWISH": {"swish_beta": 1.7},
}


def pointwise(seed, data_type=None, mode=None, modes=MODES, types=FLOATS):
    case = Case(seed, data_type, types)
    mode, dims = mode or case.turn(modes), case.dims(case.between(1, 5))

    def operand(position):
        own = tuple(1 if case.chance(0.3) else extent for extent in dims)[case.between(0, len(dims)) :]
        return case.input(f"in_{position}", own if position else dims, "boolean" if position == 2 else None)

    operands = [operand(position) for position in range(ARITY[mode])]
    if len(operands) == 2 and case.chance(0.3):
        operands.reverse()
    attributes = ATTRIBUTES.get(mode.name.partition("_")[0], {}) if case.data_type.is_float else {}
    fields = {name: value for name, value in attributes.items() if case.chance()}
    if mode is PointwiseMode.GEN_INDEX:
        fields["axis"] = case.between(0, len(dims) - 1)
    case.output("out", case.graph.pointwise(mode, *operands, **fields))
    graph, inputs = case.finish()
    if mode.name.startswith(("CMP", "LOGICAL")):  # ties and zeros must occur
        inputs = {name: np.round(array.astype(np.float64)).astype(array.dtype) for name, array in inputs.items()}
    elif case.data_type.bits >= 32 and case.data_type.is_integral:  # past what a float holds exactly
        inputs["in_0"] = inputs["in_0"] * (2 ** (case.data_type.bits - 5) + 1)
    return graph, inputs


def integer_pointwise(seed, data_type=None, mode=None):
    return pointwise(seed, data_type, mode, INTEGER_MODES, INTEGERS)


def conversion(seed, data_type=None, source=None):
    """IDENTITY into each type in turn, with values past its range."""
    case = Case(seed, source, [*TYPES, *FLOATS * 3])
    dims, dtype = case.dims(case.between(1, 3), high=9), case.data_type.numpy
    x = case.input("x", dims, broadcast=False)
    case.output("y", case.graph.identity(x), data_type or case.turn(TYPES))
    values = case.rng.standard_normal(dims) * 10.0 ** case.rng.uniform(-3, 6, dims)
    values = values.astype(np.float32).astype(np.float64)
    if case.data_type is DataType.BOOLEAN:
        return case.finish(x=values > 0)
    values = np.clip(values, *limits(dtype))
    if case.data_type.is_float and case.data_type.bits > 8:
        values = np.where(case.rng.random(dims) < 0.1, case.rng.choice([np.nan, np.inf, -np.inf, 0], dims), values)
    return case.finish(x=values if case.data_type.is_float else values.astype(np.int64))
