from hipserve.graph import ReductionMode
from tests.cases.case import FLOATS, Case
from tests.cases.pointwise import INTEGERS

MODES = [mode for mode in ReductionMode if mode]


def reduction(seed, data_type=None, mode=None, types=FLOATS):
    case = Case(seed, data_type, types)
    mode, rank = mode or case.turn(MODES), case.between(1, 4)
    dims, axis = list(case.dims(rank)), case.between(0, rank - 1)
    dims[axis] = case.pick([2, 5, 33, 300])
    x = case.input("x", dims, broadcast=False)
    axes = [other for other in range(rank) if other == axis or case.chance(0.4)]
    result_type = case.pick([None, case.wide if case.data_type.is_float else "int64"])
    if mode is ReductionMode.NORM2 and not case.data_type.is_float:
        result_type = "float32"
    case.output("y", case.graph.reduction(x, mode, axes=axes), result_type)
    graph, inputs = case.finish()
    if mode is ReductionMode.MUL_NO_ZEROS:
        inputs["x"][case.rng.random(dims) < 0.3] = 0
    return graph, inputs


def integer_reduction(seed, data_type=None, mode=None):
    return reduction(seed, data_type, mode, INTEGERS)
