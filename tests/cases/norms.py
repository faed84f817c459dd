from tests.cases.case import Case


def channels(case, *names):
    dims = (case.between(3, 5), *case.dims(case.between(1, 4), high=6))
    parameters = (1, dims[1], *[1] * (len(dims) - 2))
    return case.input("x", dims, broadcast=False), *(case.input(name, parameters, case.wide) for name in names)


def batchnorm_inference(case):
    case.output("y", case.graph.batchnorm_inference(*channels(case, "mean", "inv_variance", "scale", "bias")))


def batchnorm_inference_variance(case):
    tensors = channels(case, "mean", "variance", "scale", "bias")
    case.output("y", case.graph.batchnorm_inference_variance_ext(*tensors, case.scalar("epsilon", 1e-3)))


def batchnorm(case):
    running = ["prev_running_mean", "prev_running_variance"] * case.chance()
    x, scale, bias, *previous = channels(case, "scale", "bias", *running)
    fields = dict(zip(running, previous, strict=True)) | dict.fromkeys(["mean", "inv_variance"], case.chance())
    if running:
        fields["momentum"] = case.scalar("momentum", 0.1)
    results = case.graph.batchnorm(x, scale, bias, case.scalar("epsilon", 1e-3), **fields)
    for name, result in zip(["y", "mean", "inv_variance", "next_mean", "next_variance"], results, strict=True):
        case.output(name, result)


def batchnorm_backward(case):
    x, scale = channels(case, "scale")
    saved = {name: case.input(name, scale.dims, case.wide, False) for name in ["mean", "inv_variance"] * case.chance()}
    return gradients(case, case.graph.batchnorm_backward(case.input("dy", x.dims), x, scale, **saved), x, saved)


def trailing(case, least_leading, full_rank):
    """x, its parameters' dims, the number of normalized axes, and its statistics' dims."""
    leading = case.dims(case.between(least_leading, 2), low=2)
    normalized = (*case.dims(case.between(0, 2), low=2, high=4), case.pick([3, 8, 37, 130]))
    ones = (1,) * len(leading) if full_rank or case.chance() else ()
    statistics = leading + (1,) * len(normalized) * (full_rank or case.chance())
    return case.input("x", leading + normalized, broadcast=False), ones + normalized, len(normalized), statistics


def layernorm(case):
    x, parameters, count, statistics = trailing(case, 0, False)
    scale, bias, epsilon = case.input("scale", parameters), case.input("bias", parameters), case.scalar("epsilon", 1e-3)
    y, mean, inverse = case.graph.layernorm(x, scale, bias, epsilon, case.chance(), normalized_dim_count=count)
    case.output("y", y)
    case.output("mean", mean and mean.set_dim(statistics))
    case.output("inv_variance", inverse and inverse.set_dim(statistics))


def layernorm_backward(case):
    x, parameters, count, statistics = trailing(case, 0, False)
    saved = {name: case.input(name, statistics, case.wide, False) for name in ["mean", "inv_variance"] * case.chance()}
    fields = saved or {"epsilon": case.scalar("epsilon", 1e-3)}
    dy, scale = case.input("dy", x.dims), case.input("scale", parameters)
    return gradients(case, case.graph.layernorm_backward(dy, x, scale, normalized_dim_count=count, **fields), x, saved)


def rmsnorm(case):
    x, parameters, _, _ = trailing(case, 1, True)
    bias = case.input("bias", parameters) if case.chance() else None
    scale, epsilon = case.input("scale", parameters), case.scalar("epsilon", 1e-3)
    y, inverse = case.graph.rmsnorm(x, scale, epsilon, case.chance(), bias=bias)
    case.output("y", y)
    case.output("inv_rms", inverse)


def rmsnorm_backward(case):
    x, parameters, _, statistics = trailing(case, 1, True)
    dy, scale = case.input("dy", x.dims), case.input("scale", parameters)
    saved = {"inv_rms": case.input("inv_rms", statistics, case.wide, False)}
    return gradients(case, case.graph.rmsnorm_backward(dy, x, scale, dbias=case.chance(), **saved), x, saved)


def gradients(case, results, x, saved):
    """Returns the saved statistics as a forward pass with epsilon 1e-5 leaves them, so that autograd agrees."""
    for name, result in zip(["dx", "dscale", "dbias"], results, strict=True):
        case.output(name, result)
    values = case.finish()[1]["x"].astype(float)
    axes = getattr(case.graph.nodes[0], "axes", (0, *range(2, len(x.dims))))
    variance = (values**2).mean(axes) if "inv_rms" in saved else values.var(axes)
    statistics = {name: values.mean(axes) if name == "mean" else (variance + 1e-5) ** -0.5 for name in saved}
    return {"x": values} | {name: statistics[name].reshape(tensor.dims) for name, tensor in saved.items()}


KINDS = [
    *(batchnorm_inference, batchnorm_inference_variance, batchnorm, batchnorm_backward),
    *(layernorm, layernorm_backward, rmsnorm, rmsnorm_backward),
]


def norms(seed, data_type=None, kind=None):
    case = Case(seed, data_type)
    return case.finish(**(kind or case.turn(KINDS))(case) or {})
