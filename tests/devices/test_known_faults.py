"""Faults that other libraries have shipped, each with the right value written out."""

import numpy as np
import pytest

from hipserve.errors import UnsupportedGraph
from hipserve.graph import Graph
from hipserve.planner import draft
from hipserve.target import Target
from hipserve.verify import compare, random_inputs, reference

NAN, INF = np.nan, np.inf


def compute(run, build, data_type="float32", **inputs):
    """The results of `build(graph, *tensors)` on these inputs, in float64."""
    graph = Graph(io_data_type=data_type)
    outputs = build(graph, *(graph.tensor(name, np.shape(array)) for name, array in inputs.items()))
    outputs = [output.set_output() for output in outputs]
    results = run(graph, inputs)
    return [results[graph.label(output)].astype(np.float64) for output in outputs]


def equal(actual, expected):
    np.testing.assert_array_equal(actual, np.broadcast_to(expected, actual.shape))


@pytest.mark.parametrize("op", ["sum", "matmul", "weight gradient"])
def test_partial_sums_are_wider_than_bfloat16(run, op):
    build, shapes = {
        "sum": (lambda g, x: g.reduction(x, "add", axes=[1]), [(1, 4096)]),
        "matmul": (Graph.matmul, [(1, 4096), (4096, 1)]),
        "weight gradient": (Graph.conv_wgrad, [(16, 1, 16, 16)] * 2),
    }[op]
    inputs = {f"x{number}": np.ones(shape) for number, shape in enumerate(shapes)}
    equal(compute(run, lambda *args: [build(*args)], "bfloat16", **inputs)[0], 4096)


@pytest.mark.parametrize("mode", ["avgpool_include_padding", "avgpool_exclude_padding"])
def test_an_average_does_not_overflow_half(run, mode):
    (y,) = compute(run, lambda g, x: g.resample_fwd(x, mode, 2)[:1], "float16", x=np.full((1, 1, 2, 2), 60000))
    equal(y, 60000)


@pytest.mark.parametrize("norm", ["batchnorm", "layernorm"])
def test_variance_survives_a_large_mean(run, norm):
    def build(g, x, scale, bias):
        return g.batchnorm(x, scale, bias, 0.0)[:3] if norm == "batchnorm" else g.layernorm(x, scale, bias, 0.0, True)

    x, parameters = np.tile([9999, 10001], (1, 1, 2048)), (1, 1, 1) if norm == "batchnorm" else (4096,)
    y, mean, inv_variance = compute(run, build, x=x, scale=np.ones(parameters), bias=np.zeros(parameters))
    equal(mean, 10000)
    np.testing.assert_allclose(inv_variance, 1, rtol=1e-6)
    np.testing.assert_allclose(y, x - 10000, rtol=1e-6)


def test_float32_products_keep_every_bit(run):
    a, b = np.zeros((2, 64, 64))
    a[0, 0], b[0, 0] = 1024.5, 1
    equal(compute(run, lambda g, a, b: [g.matmul(a, b)], a=a, b=b)[0], a)


@pytest.mark.parametrize("data_type", ["float32", "float16"])
@pytest.mark.parametrize(
    ("name", "values", "slopes"),
    [
        ("tanh", [-1, -1, 1, 1], [0, 0, 0, 0]),
        ("sigmoid", [0, 0, 1, 1], [0, 0, 0, 0]),
        *((name, [0, 0, 50, 1e4], [0, 0, 1, 1]) for name in ("softplus", "gelu", "gelu_approx_tanh", "swish")),
        ("elu", [-1, -1, 50, 1e4], [0, 0, 1, 1]),
    ],
)
def test_activations_reach_their_limits(run, name, values, slopes, data_type):
    def build(g, x, dy):
        return g.pointwise(f"{name}_fwd", x), g.pointwise(f"{name}_bwd", dy, x)

    results = compute(run, build, data_type, x=np.array([-1e4, -50, 50, 1e4]), dy=np.ones(4))
    np.testing.assert_allclose(results, [values, slopes], rtol=1e-6, atol=1e-15)


def test_a_maximum_keeps_nan(run):
    def build(g, x):
        yield from (g.relu(x), g.max(x, 2.0), g.min(2.0, x))
        yield from (g.reduction(x, mode, axes=[3]) for mode in ("max_op", "min_op", "amax"))
        yield from g.resample_fwd(x, "maxpool", (1, 2), True, stride=1)

    results = compute(run, build, x=np.array([1, NAN, 3, 4]).reshape(1, 1, 1, 4))
    expected = [[1, NAN, 3, 4], [2, NAN, 3, 4], [1, NAN, 2, 2], NAN, NAN, NAN, [NAN, NAN, 4], [1, 1, 3]]
    for result, values in zip(results, expected, strict=True):
        equal(result, values)


@pytest.mark.parametrize("padding", [0, 1])
def test_a_window_of_minus_infinity_has_a_winner(run, padding):
    def build(g, x, dy):
        window = {"window": 2 + padding, "pre_padding": padding, "post_padding": 0}
        y, index = g.resample_fwd(x, "maxpool", generate_index=True, **window)
        return y, index, g.resample_bwd(dy, "maxpool", dim=x.dims, index=index, **window)

    y, index, dx = compute(run, build, x=np.full((1, 1, 2, 2), -INF), dy=np.full((1, 1, 1, 1), 5))
    equal(y, -INF)
    equal(index, 0)
    equal(dx, [[5, 0], [0, 0]])


@pytest.mark.parametrize("data_type", ["float32", "float16"])
def test_a_row_with_nothing_visible_gives_zeros(run, data_type):
    def build(g, q, k, v, do, bias):
        (o, stats), dbias = g.sdpa(q, k, v, generate_stats=True, attn_mask=bias), g.virtual()
        return o, stats, *g.sdpa_backward(q, k, v, o, do, stats, attn_mask=bias, dbias=dbias), dbias

    q, k, v, do = np.random.default_rng(0).standard_normal((4, 1, 1, 4, 16))
    bias = np.zeros((1, 1, 4, 4))
    bias[:, :, 2] = -INF
    o, stats, dq, dk, dv, dbias = compute(run, build, data_type, q=q, k=k, v=v, do=do, bias=bias)
    equal(stats[0, 0, 2], -INF)
    for array in (o, dq, dbias):
        equal(array[0, 0, 2], 0)
    assert all(np.isfinite(array).all() and array.any() for array in (o, dq, dk, dv, dbias))


def test_weight_gradient_of_a_one_pixel_image(run):
    def build(g, dy, x):
        return [g.conv_wgrad(dy, x, (3, 1, 3, 2), padding=(2, 1), stride=(2, 1))]

    equal(compute(run, build, dy=np.ones((3, 3, 2, 2)), x=np.ones((3, 1, 1, 1)))[0], [[3, 3], [0, 0], [3, 3]])


@pytest.mark.parametrize(
    ("mode", "averages", "gradient"),
    [
        ("avgpool_exclude_padding", [[3, 4.5], [7.5, 9]], [[1, 1, 2], [1, 1, 2], [2, 2, 4]]),
        ("avgpool_include_padding", [[3, 2.25], [3.75, 2.25]], 1),
    ],
)
def test_unequal_padding_sets_the_divisor(run, mode, averages, gradient):
    def build(g, x, dy):
        window = {"window": 2, "pre_padding": 0, "post_padding": 1}
        return g.resample_fwd(x, mode, **window)[0], g.resample_bwd(dy, mode, dim=x.dims, **window)

    y, dx = compute(run, build, x=np.arange(1, 10).reshape(1, 1, 3, 3), dy=np.full((1, 1, 2, 2), 4))
    equal(y, averages)
    equal(dx, gradient)


def every_op(n, c):
    """For each family, the results of its nodes on tensors of batch `n` with `c` channels or heads."""

    def image(g):
        return g.tensor(dim=(n, c, 2, 2))

    def channels(g):
        return g.tensor(dim=(1, c, 1, 1))

    def filters(g):
        return g.tensor(dim=(c, 1, 1, 1))

    def attention_backward(g):
        x = image(g)
        return g.sdpa_backward(x, x, x, image(g), x, g.tensor(dim=(n, c, 2, 1), data_type="float32"))

    def pooling(g):
        y, index = g.resample_fwd(image(g), "maxpool", 2, True)
        return y, g.resample_bwd(y, "maxpool", 2, index=index)

    return {
        "pointwise": lambda g: [g.add(image(g), channels(g))],
        "reduction": lambda g: [g.reduction(image(g), "add", axes=[3])],
        "batchnorm": lambda g: g.batchnorm(image(g), channels(g), channels(g))[:1],
        "layernorm": lambda g: g.layernorm(g.tensor(dim=(n, c, 4)), g.tensor(dim=(4,)), g.tensor(dim=(4,)))[:1],
        "pooling": pooling,
        "conv_fprop": lambda g: [g.conv_fprop(image(g), filters(g))],
        "conv_dgrad": lambda g: [g.conv_dgrad(image(g), filters(g), (n, c, 2, 2))],
        "conv_wgrad": lambda g: [g.conv_wgrad(image(g), image(g), (c, 1, 1, 1))],
        "matmul": lambda g: [g.matmul(image(g), image(g))],
        "attention": lambda g: g.sdpa(*[image(g)] * 3)[:1],
        "attention_backward": attention_backward,
        "gather": lambda g: [g.gather(image(g), g.tensor(dim=(3,), data_type="int32"), axis=3)],
    }


def graph_of(build, data_type="float32"):
    graph = Graph(io_data_type=data_type)
    for output in build(graph):
        output.set_output()
    return graph.validate()


def check(run, graph):
    inputs = random_inputs(graph)
    assert not compare(graph, reference(graph, inputs), run(graph, inputs))


@pytest.mark.parametrize("op", every_op(1, 1))
@pytest.mark.parametrize(("n", "c"), [(65_537, 1), (1, 65_537)], ids=["batch", "channels"])
def test_an_axis_longer_than_a_grid_allows(run, op, n, c):
    graph = graph_of(every_op(n, c)[op])
    if run.device_name == "interpreter":  # it would take minutes over so many programs, so only their grid is checked
        assert all(max(call.grid[1:]) < 2**16 for step in run.plan(graph).steps for call in step.calls)
    else:
        check(run, graph)


@pytest.mark.parametrize("op", every_op(1, 1))
def test_strides_that_reach_past_32_bits(run, op, monkeypatch):
    """The second batch starts past element 2**31 and byte 2**32. The gap before it is never touched."""
    fill = run.device.fill
    monkeypatch.setattr(run.device, "fill", lambda at, byte, size, stream: fill(at, byte, min(size, 2**20), stream))
    graph = graph_of(every_op(2, 3)[op], "float16")
    for tensor in (graph.inputs[0], graph.outputs[0]):
        if tensor.dims[0] == 2:
            tensor.set_stride((2**31 + 64, *tensor.strides[1:]))
    check(run, graph.validate())


@pytest.mark.gpu
def test_the_last_of_more_than_2_to_the_32_elements(run):
    graph = Graph(io_data_type="uint8")
    table = graph.add(graph.tensor("rows", (65_537, 1)), graph.tensor("columns", (1, 65_539))).set_output()
    graph.reduction(table, "add", (1, 1)).set_output().set_data_type("int64")
    inputs = {"rows": np.arange(65_537) % 100, "columns": np.arange(65_539) % 101}
    drafted, last, total = run.draft(graph), np.zeros(1, np.uint8), np.zeros(1, np.int64)
    with run.load(drafted.plan, drafted.sources) as resident:
        resident.upload(inputs)
        resident.enqueue()
        run.device.copy(last.ctypes.data, resident.addresses[2] + table.size - 1, 1, run.handle.stream)
        run.device.copy(total.ctypes.data, resident.addresses[3], 8, run.handle.stream)
        resident.loaded.finish(run.handle)
    assert last == 36 + 90
    assert total == 65_539 * inputs["rows"].sum() + 65_537 * inputs["columns"].sum()


@pytest.mark.gpu
def test_a_workspace_of_more_than_2_to_the_32_bytes(run):
    graph = Graph(io_data_type="float32")
    table = graph.matmul(graph.tensor("rows", (32_769, 16)), graph.tensor("columns", (16, 65_537)))
    graph.matmul(table, graph.tensor("last", (65_537, 16))).set_output().set_name("y")
    rows, last = np.arange(32_769)[:, None] % 1000 * np.eye(1, 16), np.zeros((65_537, 16))
    last[-1] = 1
    assert run.plan(graph).workspace_bytes > 2**32
    equal(run(graph, {"rows": rows, "columns": np.ones((16, 65_537)), "last": last})["y"], rows[:, :1])


@pytest.mark.parametrize("op", every_op(1, 1))
def test_no_hip_launch_has_more_than_2_to_the_32_threads_on_an_axis(op):
    """An engine that cannot cover 2**33 images within the limit must say so."""
    try:
        plan = draft(graph_of(every_op(2**17, 2**16)[op], "float16"), Target.named("gfx942")).plan
    except UnsupportedGraph as refusal:
        assert "needs a larger grid" in str(refusal)
        return
    calls = [call for step in plan.steps for call in step.calls]
    assert calls and all(call.grid[0] * call.block < 2**32 and max(call.grid[1:]) < 2**16 for call in calls)


SCALINGS = {
    "mul": lambda g, x, scale: g.mul(x, scale),
    "matmul": lambda g, x, scale: g.matmul(x, scale),
    "identity": lambda g, x, scale: g.identity(g.mul(x, scale)),
    "concat": lambda g, x, scale: g.concat([g.mul(x, g.view(scale, (1, 2), offset=start)) for start in (0, 2)], 1),
}


@pytest.mark.parametrize("scaling", SCALINGS)
def test_a_scaled_softmax_of_huge_values_is_finite(run, scaling):
    """Both readers of the product must see it rounded, or the difference at the maximum is not zero."""
    graph = Graph(io_data_type="float32")
    scaled = SCALINGS[scaling](graph, graph.tensor("x", (8, 1)), graph.tensor("scale", (1, 4)))
    weights = graph.exp(graph.sub(scaled, graph.reduction(scaled, "max", axes=[1])))
    graph.div(weights, graph.reduction(weights, "add", axes=[1])).set_output().set_name("y")
    inputs = {"x": np.linspace(-3e30, 1e30, 8), "scale": np.full(4, 0.3)}
    np.testing.assert_allclose(run(graph, inputs)["y"], 0.25, rtol=1e-6)
    # Only a compiler fuses a product into a sum, so without a GPU the source has to show the rounding.
    assert any("tl.fma" in source.text for source in draft(graph, Target.named("sm_90")).sources.values())


@pytest.mark.parametrize("size", [4, 16])
def test_a_global_max_pool_of_a_virtual_half_finds_its_winner(run, size):
    """The maximum and the search for it run in two kernels, and both must see the same rounding."""
    graph = Graph(io_data_type="bfloat16")
    y = graph.conv_fprop(graph.tensor("x", (1, 16, size, size)), graph.tensor("w", (16, 16, 1, 1)))
    _, index = graph.resample_fwd(y.set_data_type("bfloat16"), "maxpool", size, True)
    index.set_output().set_name("index").set_data_type("int32")
    x = np.zeros((16, size * size))
    x[:3, 5] = 1  # the sum is 3 + 3 / 128, which bfloat16 lacks
    equal(run(graph, {"x": x, "w": np.full((16, 16), 1 + 2**-7)})["index"], 5)


@pytest.mark.parametrize("op", ["mul", "matmul"])
@pytest.mark.parametrize("extreme", ["max", "min"])
def test_the_extreme_of_a_virtual_half_equals_one_of_its_values(run, op, extreme):
    graph, rows = Graph(io_data_type="bfloat16"), 9000 if op == "mul" else 64
    y = getattr(graph, op)(graph.tensor("x", (rows, 16)), graph.tensor("w", (1 if op == "mul" else 16, 16)))
    wide = graph.identity(y.set_data_type("bfloat16")).set_data_type("float32")
    best = graph.reduction(wide, extreme, axes=[0]).set_data_type("bfloat16" if op == "mul" else "float32")
    graph.cmp_eq(wide, best).set_output().set_name("wins")
    assert run(graph, random_inputs(graph.validate()))["wins"].any(axis=0).all()


def test_a_single_float64_result_is_summed_in_float64(run):
    graph = Graph(io_data_type="float32")
    graph.reduction(graph.tensor("x", (2,)), "add", axes=[0]).set_output().set_name("y").set_data_type("float64")
    equal(run(graph, {"x": np.array([1, 2.0**-30])})["y"], 1 + 2.0**-30)


@pytest.mark.parametrize("copy", [Graph.identity, lambda g, x: g.view(x, (2, 2))], ids=["identity", "view"])
def test_an_output_that_copies_a_virtual_half_is_read_as_it_is_stored(run, copy):
    graph = Graph(io_data_type="bfloat16")
    virtual = graph.add(graph.tensor("x", (4,), data_type="float32"), 1.0).set_data_type("bfloat16")
    graph.sub(copy(graph, virtual).set_output().set_name("y"), 1.0).set_output().set_name("rest")
    outputs = run(graph, {"x": np.full(4, 2**-10)})
    equal(outputs["y"], 1)
    equal(outputs["rest"], 0)
