"""What the planner makes of a graph: its steps, kernels and workspace. No kernel runs here."""

import re

import pytest

from hipserve.engines.layout import channels_last
from hipserve.errors import InvalidRequest, UnsupportedGraph
from hipserve.graph import Graph, row_major
from hipserve.planner import Options, draft, plan_id, query
from hipserve.target import Target

ROWS, IMAGES, CHANNELS_LAST = (512, 1000), (32, 64, 28, 28), (64 * 28 * 28, 1, 28 * 64, 64)


@pytest.fixture(params=["gfx942", "sm_90"])
def plan_of(request):
    def plan(graph, *outputs, **options):
        for output in outputs:
            output.set_output()
        return draft(graph.validate(), Target.named(request.param), Options(**options)).plan

    return plan


@pytest.fixture
def g():
    return Graph(io_data_type="bfloat16")


def kernels(plan):
    return [(step.engine, len(step.calls)) for step in plan.steps]


def channels(g, name):
    return g.tensor(name, (1, 64, 1, 1), data_type="float32")


def adam(g, name, dims):
    w, gradient, m, v = (g.tensor(f"{name}.{part}", dims) for part in ("w", "gradient", "m", "v"))
    m = g.add(g.mul(m, 0.9), g.mul(gradient, 0.1)).set_name(f"{name}.m'")
    v = g.add(g.mul(v, 0.99), g.mul(g.mul(gradient, gradient), 0.01)).set_name(f"{name}.v'")
    return g.sub(w, g.div(m, g.add(g.sqrt(v), 1e-8))).set_name(f"{name}.w'"), m, v


def in_place(plan):
    return {port.name: {plan.inputs[position].name for position in port.in_place} for port in plan.outputs}


@pytest.mark.parametrize("dims", [ROWS, (2048, 50_000)], ids=["held", "looped"])
def test_softmax_is_one_kernel(g, plan_of, dims):
    x = g.tensor("x", dims)
    weights = g.exp(g.sub(x, g.reduction(x, "max", axes=[1])))
    plan = plan_of(g, g.div(weights, g.reduction(weights, "add", axes=[1])))
    assert (kernels(plan), plan.workspace_bytes) == ([("TRITON_FUSED", 1)], 0)


def test_bias_gelu_add_is_one_kernel(g, plan_of):
    y = g.add(g.gelu(g.add(g.tensor("x", ROWS), g.tensor("bias", ROWS[1:]))), g.tensor("skip", ROWS))
    assert kernels(plan_of(g, y)) == [("TRITON_FUSED", 1)]


def test_adam_is_one_kernel_in_place(g, plan_of):
    plan = plan_of(g, *adam(g, "a", ROWS))
    assert kernels(plan) == [("TRITON_FUSED", 1)]
    assert all(name.removesuffix("'") in inputs for name, inputs in in_place(plan).items())


def test_many_small_updates_share_few_launches(g, plan_of):
    plan = plan_of(g, *(each for n in range(96) for each in adam(g, f"p{n}", (64 + n % 5, 3))))
    assert kernels(plan) == [("TRITON_FUSED", 3)]
    assert all(name.removesuffix("'") in inputs for name, inputs in in_place(plan).items())


def test_add_rmsnorm_is_one_kernel(g, plan_of):
    total = g.add(g.tensor("x", ROWS), g.tensor("skip", ROWS))
    assert kernels(plan_of(g, total, g.rmsnorm(total, g.tensor("scale", (1, 1000)))[0])) == [("TRITON_FUSED", 1)]


@pytest.mark.parametrize("strides", [None, CHANNELS_LAST], ids=["nchw", "nhwc"])
def test_training_batchnorm_with_relu_is_at_most_three_kernels(g, plan_of, strides):
    running = {"prev_running_mean": channels(g, "m"), "prev_running_variance": channels(g, "v"), "momentum": 0.1}
    y, *statistics = g.batchnorm(g.tensor("x", IMAGES, strides), channels(g, "scale"), channels(g, "bias"), **running)
    ((engine, count),) = kernels(plan_of(g, g.relu(y), *statistics))
    assert engine == "TRITON_FUSED" and count <= 3


def test_layernorm_backward_reads_its_inputs_in_one_kernel(g, plan_of):
    saved = {name: g.tensor(name, (512, 1), data_type="float32") for name in ("mean", "inv_variance")}
    gradients = g.layernorm_backward(g.tensor("dy", ROWS), g.tensor("x", ROWS), g.tensor("scale", ROWS[1:]), **saved)
    assert kernels(plan_of(g, *gradients)) == [("TRITON_FUSED", 2)]  # the second adds up the parameters' gradients


def test_an_epilogue_passes_through_views(g, plan_of):
    product = g.matmul(
        g.view(g.tensor("x", (8, 64, 96)), (512, 96)), g.view(g.tensor("w", (1000, 96)), (96, 1000), (1, 96))
    )
    plan = plan_of(g, g.gelu(g.add(g.view(product, (8, 64, 1000)), g.tensor("bias", (1000,)))))
    assert (kernels(plan), plan.workspace_bytes) == ([("TRITON_MATMUL", 1)], 0)
    assert plan.steps[0].nodes == tuple(range(len(g.nodes)))


def convolved(g, strides=CHANNELS_LAST):
    return g.conv_fprop(g.tensor("x", IMAGES, strides), g.tensor("w", (64, 64, 3, 3), (576, 1, 192, 64)), padding=1)


def test_convolution_bias_add_relu_is_one_kernel(g, plan_of):
    plan = plan_of(g, g.relu(g.add(g.add(convolved(g), channels(g, "bias")), g.tensor("skip", IMAGES, CHANNELS_LAST))))
    assert (kernels(plan), plan.workspace_bytes) == ([("TRITON_CONV", 1)], 0)


def test_a_convolution_sums_its_channels_for_a_batchnorm(g, plan_of):
    y = g.batchnorm(convolved(g), channels(g, "scale"), channels(g, "bias"))[0]
    assert kernels(plan_of(g, g.relu(y))) == [("TRITON_CONV", 3)]


def test_a_convolution_copies_its_input_at_most_once_and_not_under_a_limit(g, plan_of):
    y = convolved(g, strides=None)
    assert plan_of(g, y).workspace_bytes == g.inputs[0].nbytes
    assert plan_of(g, y, knobs={"global.workspace_size_limit": 0}).workspace_bytes == 0


@pytest.mark.parametrize("rows, depth, columns", [(1, 8192, 4096), (8, 100_000, 8), (512, 256, 512)])
def test_a_product_and_its_norm_take_no_scratch_memory_under_a_limit(plan_of, rows, depth, columns):
    g = Graph(io_data_type="float32")
    c = g.matmul(g.tensor("a", (rows, depth)), g.tensor("b", (depth, columns)))
    plan = plan_of(g, g.rmsnorm(c, g.tensor("scale", (1, columns)))[0], knobs={"global.workspace_size_limit": 0})
    assert plan.workspace_bytes == c.nbytes


@pytest.mark.parametrize("data_type", ["bfloat16", "float32", "float64"])
@pytest.mark.parametrize("rows", [128, 4096, 2**20])
def test_column_sums_take_no_scratch_memory_under_a_limit(plan_of, rows, data_type):
    g = Graph(io_data_type=data_type)
    x, scale = g.tensor("x", (rows, 64)), g.tensor("scale", (1, 64))
    product = g.matmul(x, g.tensor("w", (64, 64)))
    outputs = product, g.reduction(product, "add", axes=[0]), g.batchnorm(x, scale, scale)[0]
    assert plan_of(g, *outputs, knobs={"global.workspace_size_limit": 0}).workspace_bytes == 0


def test_dequantizing_fuses_into_a_matmul(g, plan_of):
    a = g.block_scale_dequantize(
        g.tensor("a", (512, 256), None, "fp8_e4m3"), g.tensor("sa", (512, 8), None, "fp8_e8m0"), 32
    )
    b = g.block_scale_dequantize(
        g.tensor("b", (256, 512), None, "fp4_e2m1"), g.tensor("sb", (8, 512), None, "fp8_e8m0"), (32, 1)
    )
    plan = plan_of(g, g.matmul(a, b))
    assert (kernels(plan), plan.workspace_bytes) == ([("TRITON_MATMUL", 1)], 0)


def test_a_weight_is_overwritten_only_after_its_last_reader(g, plan_of):
    x, dy, w = g.tensor("x", (64, 32)), g.tensor("dy", (64, 48)), g.tensor("w", (32, 48))
    updated = g.sub(w, g.matmul(g.view(x, (32, 64), (1, 32)), dy)).set_name("w'")
    plan = plan_of(g, updated, g.matmul(dy, g.view(w, (48, 32), (1, 48))))
    assert in_place(plan)["w'"] == {"w"}


def test_batchnorms_scale_is_updated_in_place(g, plan_of):
    dy, x = g.tensor("dy", IMAGES, CHANNELS_LAST), g.tensor("x", IMAGES, CHANNELS_LAST)
    scale, saved = channels(g, "scale"), {"mean": channels(g, "mean"), "inv_variance": channels(g, "inverse")}
    dx, dscale, _ = g.batchnorm_backward(dy, x, scale, **saved)
    plan = plan_of(g, dx, g.sub(scale, dscale).set_name("scale'").set_data_type("float32"))
    assert in_place(plan)["scale'"] == {"scale"}


def test_a_small_update_waits_for_a_later_kernel_that_reads_the_old_value(g, plan_of):
    dy, x, scale = g.tensor("dy", (8192, 1000)), g.tensor("x", (8192, 1000)), g.tensor("scale", (1, 1000))
    updated = g.sub(scale, g.reduction(g.mul(dy, x), "add", axes=[0])).set_name("scale'")
    scaled = g.mul(dy, scale)
    plan = plan_of(g, updated, g.sub(scaled, g.reduction(g.mul(scaled, x), "add", axes=[1])))
    assert in_place(plan)["scale'"] == {"scale"}


def test_a_transposed_read_is_not_in_place(g, plan_of):
    x = g.tensor("x", (64, 64))
    assert in_place(plan_of(g, g.add(x, g.view(x, (64, 64), (1, 64))).set_name("y"))) == {"y": set()}


def test_a_long_chain_needs_only_its_live_tensors(g, plan_of):
    x = g.tensor("x", (64, 64))
    for _ in range(400):  # a transpose ends a kernel
        x = g.tanh(g.add(x, g.view(x, (64, 64), (1, 64))))
    assert plan_of(g, x).workspace_bytes <= 3 * 4 * 64 * 64


def test_equal_layers_share_their_kernels(g, plan_of):
    x = g.tensor("x", (64, 64))
    for layer in range(6):
        x = g.relu(g.matmul(x, g.tensor(f"w{layer}", (64, 64)))).set_data_type("bfloat16")
    plan = plan_of(g, x)
    assert (len(plan.steps), len(plan.kernels)) == (6, 1)


def test_a_foreign_op_is_refused_with_every_reason(g, plan_of):
    (y,) = g.custom_op("vendor.thing", [g.tensor("x", (4,))], 1)
    y.set_dim((4,))
    with pytest.raises(UnsupportedGraph, match=r"(?s)TRITON_CONV: takes.*TRITON_FUSED: takes.*NUMPY"):
        plan_of(g, y)


def test_a_query_says_which_engines_take_the_whole_graph(g):
    g.relu(convolved(g)).set_output()
    answers = {each.name: each for each in query(g.validate(), Target.named("gfx942"), Options())}
    assert answers["TRITON_CONV"].applicable and not answers["TRITON_FUSED"].applicable
    assert "takes pointwise" in answers["TRITON_FUSED"].reason


def test_a_plans_id_follows_its_meaning(g):
    g.relu(g.tensor("x", (4,))).set_output()
    g.validate()
    assert (
        plan_id(g, Options())
        == plan_id(g, Options(knobs={"allow_tf32": 0}))
        != plan_id(g, Options(knobs={"allow_tf32": 1}))
    )
    assert plan_id(g, Options("numpy")) == plan_id(g, Options("NUMPY")) != plan_id(g, Options())
    for knobs in ({"allow_tf32": 2}, {"unheard_of": 1}):
        with pytest.raises(InvalidRequest, match=next(iter(knobs))):
            plan_id(g, Options(knobs=knobs))


def rotary(g, x, dims):
    half, strides = (*dims[:-1], dims[-1] // 2), row_major(dims)
    rotated = g.concat([g.neg(g.view(x, half, strides, half[-1])), g.view(x, half, strides)], -1)
    return g.add(g.mul(x, g.tensor("cos", dims[-2:])), g.mul(rotated, g.tensor("sin", dims[-2:])))


def test_a_concat_of_few_pieces_fuses_on_both_sides(g, plan_of):
    plan = plan_of(g, rotary(g, g.tensor("x", (8, 256, 64)), (8, 256, 64)))
    assert (kernels(plan), plan.workspace_bytes) == ([("TRITON_FUSED", 1)], 0)


def test_cross_entropy_stores_its_logits_narrow_and_nothing_else_of_their_size(g, plan_of):
    rows, classes = 2048, 32000
    logits = g.matmul(g.tensor("x", (rows, 256)), g.tensor("w", (256, classes))).set_data_type("bfloat16")
    shifted = g.sub(wide := g.identity(logits), g.reduction(wide, "max", axes=[1]))
    logs = g.sub(shifted, g.log(g.reduction(g.exp(shifted), "add", axes=[1])))
    loss = g.gather(g.view(logs, (rows * classes,)), g.tensor("picked", (rows,), data_type="int64"))
    labels = g.cmp_eq(g.tensor("label", (rows, 1), data_type="int32"), g.tensor("all", (classes,), data_type="int32"))
    plan = plan_of(g, loss, g.sub(g.exp(logs), g.binary_select(1.0, 0.0, labels)))
    assert plan.workspace_bytes < 1.01 * 2 * rows * classes


@pytest.mark.parametrize("depth, operands", [(256, [5, 3]), (2048, [3, 6])])
def test_a_long_product_leaves_a_residual_to_the_norm_that_reads_it_anyway(g, plan_of, depth, operands):
    y = g.add(g.matmul(g.tensor("x", (8192, depth)), g.tensor("w", (depth, 1024))), g.tensor("bias", (1024,)))
    total = g.add(y.set_data_type("bfloat16"), g.tensor("skip", (8192, 1024)))
    (step,) = plan_of(g, total, g.rmsnorm(total, g.tensor("scale", (1, 1024)))[0]).steps
    assert [len(call.args) for call in step.calls] == operands


def test_a_value_is_stored_after_those_made_from_it(g):
    """Otherwise Triton can fail to compile AdamW's update of a batchnorm."""
    first = g.exp(g.tensor("x", (64, 64))).set_output()
    g.sqrt(first).set_output()
    (source,) = draft(g.validate(), Target.named("sm_90")).sources.values()
    stored = [int(number) for number in re.findall(r"tl\.store\(v\d+, v(\d+)", source.text)]
    assert len(stored) == 2 and stored[0] > stored[1]


def test_a_small_depthwise_weight_gradient_fills_the_device(g):
    dy, x = (
        g.tensor(name, (32, 96, side, side), channels_last((32, 96, side, side)))
        for name, side in zip("yx", (16, 32), strict=True)
    )
    g.conv_wgrad(dy, x, (96, 1, 3, 3), stride=2, padding=1).set_output()
    target = Target.named("sm_90")
    assert draft(g.validate(), target).plan.steps[0].calls[0].grid[0] > target.processors // 2
