from tests.cases.case import FLOATS, Case

BATCHES = [(1, 1), (3, 3), (1, 3), (2, 1), (2, 4), (6, 2)]


def matmul(seed, data_type=None):
    case = Case(seed, data_type, [*FLOATS * 2, "fp8_e4m3", "fp8_e5m2", "int8"])
    m, n, k = (case.pick([1, 2, 7, 16, 33, 70]) for _ in range(3))
    batches = [case.pick(BATCHES) for _ in range(case.between(0, 2))]
    a = case.input("a", (*(pair[0] for pair in batches), m, k))
    b = case.input("b", (*(pair[1] for pair in batches), k, n))
    widened = case.wide if case.data_type.is_float else "int32"
    case.output("c", case.graph.matmul(a, b), widened if case.data_type.bits == 8 or case.chance(0.2) else None)
    return case.finish()
