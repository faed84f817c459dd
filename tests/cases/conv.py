from tests.cases.case import Case

KINDS = ["fprop", "dgrad", "wgrad"]


def conv(seed, data_type=None, kind=None, rank=None):
    case = Case(seed, data_type)
    kind, rank = kind or case.turn(KINDS), rank or case.pick([1, 2, 2, 3])
    groups, batch = case.pick([1, 2, 3]), case.between(1, 3)
    channels, filters = case.pick([1, 2, 3, 16, 19]), case.pick([1, 2, 5, 17])
    taps, dilation, stride = case.dims(rank, 1, 4), case.dims(rank, 1, 2), case.dims(rank, 1, case.pick([1, 3]))
    pre, post = case.dims(rank, 0, 2), case.dims(rank, 0, 2)
    needed = [d * (r - 1) + 1 - a - b for r, d, a, b in zip(taps, dilation, pre, post, strict=True)]
    image = [max(case.between(1, 18 // rank), least) for least in needed]
    outputs = [(n - least) // s + 1 for n, least, s in zip(image, needed, stride, strict=True)]
    x, w = (batch, groups * channels, *image), (groups * filters, channels, *taps)
    y = (batch, groups * filters, *outputs)
    fields = {"pre_padding": pre, "post_padding": post, "stride": stride, "dilation": dilation}
    fields["conv_mode"] = "convolution" if case.chance(0.25) else "cross_correlation"
    if kind == "fprop":
        case.output("y", case.graph.conv_fprop(case.input("x", x), case.input("w", w), **fields))
    elif kind == "dgrad":
        case.output("dx", case.graph.conv_dgrad(case.input("dy", y), case.input("w", w), x, **fields))
    else:
        case.output("dw", case.graph.conv_wgrad(case.input("dy", y), case.input("x", x), w, **fields))
    return case.finish()
