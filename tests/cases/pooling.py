import math

import numpy as np

from tests.cases.case import Case

KINDS = [
    (mode, backward)
    for backward in (False, True)
    for mode in ("maxpool", "avgpool_exclude_padding", "avgpool_include_padding")
]
INDEX_TYPES = ["int8", "uint8", "uint16", "int32", "uint32", "int64", "uint64"]


def pooling(seed, data_type=None, kind=None):
    case = Case(seed, data_type)
    (mode, backward), rank = kind or case.turn(KINDS), case.between(1, 3)
    window, pre, post = case.dims(rank, 1, 4), case.dims(rank, 0, 2), case.dims(rank, 0, 2)
    image = [max(case.between(1, 8), w - a - b) for w, a, b in zip(window, pre, post, strict=True)]
    dims = (*case.dims(2, high=4), *image)
    fields = {"stride": case.dims(rank, 1, 3), "pre_padding": pre, "post_padding": post}
    fields["padding_mode"] = case.pick(["neg_inf_pad", "neg_inf_pad", "zero_pad", "padding_not_set"])
    index_type = case.pick(INDEX_TYPES[2 * (math.prod(image) > 127) :])
    if backward:
        axes = zip(image, pre, post, window, fields["stride"], strict=True)
        dy = case.input("dy", (*dims[:2], *((n + a + b - w) // s + 1 for n, a, b, w, s in axes)))
        index = case.index("index", dy.dims, index_type) if mode == "maxpool" else None
        case.output("dx", case.graph.resample_bwd(dy, mode, window, dims, index=index, **fields))
        return case.finish()
    indexed = mode == "maxpool" and case.chance(0.8)
    y, index = case.graph.resample_fwd(case.input("x", dims, broadcast=False), mode, window, indexed, **fields)
    case.output("y", y)
    case.output("index", index, index_type)
    if mode == "maxpool" and case.chance():  # ties, among the elements and with zero padding
        return case.finish(x=case.rng.choice([-np.inf, -1, 0, 0, 1, 2, np.nan], dims, p=[0.2, *[0.15] * 5, 0.05]))
    return case.finish()
