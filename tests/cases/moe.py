import numpy as np

from tests.cases.case import Case

KINDS = ["none", "gather", "scatter", "backward"]


def moe(seed, data_type=None, kind=None):
    case = Case(seed, data_type)
    kind, experts, rows = kind or case.turn(KINDS), case.between(1, 4), case.pick([1, 6, 37, 80])
    k, n = case.pick([1, 16, 21]), case.pick([1, 16, 35])
    token = case.input("token", (1, case.between(1, 20) if kind == "gather" else rows, k))
    groups = experts if kind == "backward" else experts * case.between(1, 2)
    starts = case.index("first_token_offset", (groups, 1, 1))
    if kind == "backward":
        case.output("dweight", case.graph.moe_grouped_matmul_bwd(case.input("doutput", (1, rows, n)), token, starts))
        return case.finish()
    routes = ["token_index", "token_ks"][: KINDS.index(kind)]
    fields = {name: case.index(name, (1, rows, 1)) for name in routes} | {"mode": kind, "top_k": case.between(1, 3)}
    output = case.graph.moe_grouped_matmul(token, case.input("weight", (experts, k, n)), starts, **fields)
    case.output("output", output.set_dim((1, rows + (kind == "scatter") * case.between(0, 5), n)))
    if case.chance(0.3):  # rows before the first group belong to no expert
        return case.finish(first_token_offset=np.sort(case.rng.integers(0, rows + 1, groups)).reshape(-1, 1, 1))
    return case.finish()
