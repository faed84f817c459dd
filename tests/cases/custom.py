import math

from hipserve.graph import row_major
from tests.cases.case import FLOATS, Case

MOVED = [*FLOATS, "int64", "int8", "boolean", "fp8_e4m3", "fp4_e2m1", "fp6_e3m2"]
INDEX_TYPES = ["int32", "int64", "int8", "uint8"]


def view(case):
    dims = case.dims(case.between(1, 4))
    x, order = case.input("x", dims), case.rng.permutation(len(dims))
    if case.chance(0.3):
        case.output("y", case.graph.view(x, [dims[axis] for axis in order]))
        return
    starts, steps = [case.between(0, extent - 1) for extent in dims], case.dims(len(dims), 1, 2)
    kept = [-(-(dims[axis] - starts[axis]) // steps[axis]) for axis in order]
    strides = [row_major(dims)[axis] * steps[axis] for axis in order]
    offset = sum(map(math.prod, zip(starts, row_major(dims), strict=True)))
    repeats = case.between(1, 2)
    case.output("y", case.graph.view(x, [repeats, *kept], [0, *strides], offset))


def along_axis(case):
    dims = case.dims(case.between(1, 3))
    axis = case.between(-len(dims), len(dims) - 1)
    return dims, axis, lambda middle: (*dims[: axis % len(dims)], *middle, *dims[axis % len(dims) + 1 :])


def concat(case):
    _, axis, around = along_axis(case)
    xs = [case.input(f"x{number}", around(case.dims(1))) for number in range(case.between(2, 4))]
    case.output("y", case.graph.concat(xs, axis))


def indices(case, extent):
    index = case.index("index", case.dims(case.between(0, 2)), index_type := case.pick(INDEX_TYPES))
    return index, {"index": case.rng.integers(0 if index_type == "uint8" else -extent, extent, index.dims)}


def gather(case):
    dims, axis, _ = along_axis(case)
    index, values = indices(case, dims[axis])
    case.output("y", case.graph.gather(case.input("x", dims), index, axis))
    return values


def scatter_add(case):
    dims, axis, around = along_axis(case)
    index, values = indices(case, dims[axis])
    case.output("y", case.graph.scatter_add(case.input("updates", around(index.dims)), index, axis, dims))
    return values


def random(case):
    seed = case.graph.tensor("seed", (1,), data_type="int64") if case.chance() else -case.between(0, 2**62)
    case.output("y", case.graph.random(seed, case.dims(case.between(1, 3), high=12), case.pick([0, 7, 2**32 - 1])))


KINDS = [(view, MOVED), (concat, MOVED), (gather, MOVED), (scatter_add, [*FLOATS, "int64"]), (random, FLOATS)]


def custom(seed, data_type=None):
    build, types = KINDS[seed % len(KINDS)]
    case = Case(seed, data_type, types)
    return case.finish(**build(case) or {})
