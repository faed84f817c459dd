"""Graphs that the seeded ones do not reach: odd values and geometry, and shapes of graph that strain the planner."""

import cProfile
import os
import subprocess
import sys

import numpy as np
import pytest

from hipserve.engines.toolchain import assembly
from hipserve.graph import Graph
from hipserve.planner import draft
from hipserve.target import Target
from hipserve.verify import random_inputs
from tests.devices.test_generated_kernels import assert_right

GFX942 = Target.named("gfx942")


def check(run, graph):
    assert_right(run, graph, random_inputs(graph.validate()))


@pytest.mark.parametrize("data_type, groups", [("float32", 4), ("int32", 1)])
def test_a_flipped_weight_gradient_that_a_later_node_reads(run_gpu, data_type, groups):
    graph = Graph(io_data_type=data_type)
    dy, x = graph.tensor("dy", (1, 4, 4)), graph.tensor("x", (1, 4, 6))
    graph.neg(graph.conv_wgrad(dy, x, (4, 4 // groups, 3), conv_mode="convolution")).set_output()
    check(run_gpu, graph)


def test_a_baked_negative_zero_keeps_its_sign(run):
    graph = Graph()
    graph.div(graph.tensor("x", (2,)), -0.0).set_name("y").set_output()
    assert run(graph, {"x": np.array([1, -1])})["y"].tolist() == [-np.inf, np.inf]


def test_a_boolean_converts_to_fp8_in_hardware():
    graph, target = Graph(), Target.named("sm_90")
    graph.cmp_gt(graph.tensor("x", (64,)), 0).set_output().set_data_type("fp8_e4m3")
    (source,) = draft(graph.validate(), target).sources.values()
    assert "e4m3" in assembly(source, target)


def test_the_largest_baked_scalar(run):
    graph = Graph(io_data_type="uint64")
    graph.sub(graph.scalar(2**64 - 1, "uint64"), graph.tensor("x", (2,))).set_name("y").set_output()
    assert run(graph, {"x": np.array([0, 5])})["y"].tolist() == [2**64 - 1, 2**64 - 6]


def test_a_product_of_bytes_wraps_as_other_integer_results_do(run):
    graph = Graph(io_data_type="int8")
    graph.matmul(graph.tensor("a", (1, 2)), graph.tensor("b", (2, 1))).set_name("c").set_output()
    assert run(graph, {"a": np.array([[100, 100]]), "b": np.array([[1], [1]])})["c"].item() == 200 - 256


@pytest.mark.parametrize("window, stride, padding", [(8, 3, 2), (3, 2**28, 2**28)])
def test_pooling_with_a_large_window_or_stride(run_gpu, window, stride, padding):
    graph, dims, geometry = Graph(), (1, 2, 11, 13), {"stride": stride, "padding": padding}
    y, index = graph.resample_fwd(graph.tensor("x", dims), "maxpool", window, True, **geometry)
    graph.resample_bwd(y.set_output(), "maxpool", window, dims, index=index.set_output(), **geometry).set_output()
    check(run_gpu, graph)


def tree(graph, count):
    terms = [graph.tensor(dim=(6, 35)) for _ in range(count)]
    while len(terms) > 1:
        terms = [graph.add(left, right) for left, right in zip(terms[::2], terms[1::2], strict=True)]
    return terms[0]


def running_sum(graph, count):
    total = graph.tensor(dim=(6, 35))
    for _ in range(count):
        total = graph.add(total, graph.tensor(dim=(6, 35)))
    return total


def shuffles(graph, count):
    """No strides can express a transpose that is then reshaped."""
    x = graph.tensor(dim=(6, 35))
    for _ in range(count // 2):
        x = graph.view(graph.view(x, (35, 6), (1, 35)), (6, 35))
    return x


def wide_concat(graph, count):
    x = graph.tensor(dim=(6, 35))
    return graph.concat([graph.add(x, float(term)) for term in range(count)])


def dead_chain(graph, count):
    x = unused = graph.tensor(dim=(6, 35))
    for _ in range(count):
        unused = graph.neg(unused)
    return graph.exp(x)


def built(shape, count):
    graph = Graph()
    shape(graph, count).set_output()
    return graph.validate()


@pytest.mark.parametrize("shape, count", [(tree, 64), (shuffles, 24), (wide_concat, 8), (dead_chain, 3)])
def test_graphs_of_unusual_shape(run_gpu, shape, count):
    check(run_gpu, built(shape, count))


@pytest.mark.parametrize("shape", [tree, running_sum])
def test_a_kernels_arguments_fit_four_kibibytes(shape):
    assert max(len(source.signature) for source in draft(built(shape, 512), GFX942).sources.values()) < 4096 // 8


def test_a_long_chain_after_pooling_is_not_written_out_for_each_window():
    graph = Graph()
    y, _ = graph.resample_fwd(graph.tensor("x", (32, 64, 56, 56)), "maxpool", 3, stride=1, padding=1)
    for _ in range(40):
        y = graph.tanh(y)
    y.set_output()
    assert max(source.text.count("\n") for source in draft(graph.validate(), GFX942).sources.values()) < 3000


@pytest.mark.parametrize("shape", [shuffles, wide_concat, dead_chain])
def test_planning_makes_calls_in_proportion_to_the_nodes(shape):
    def calls(graph):
        with cProfile.Profile() as profile:
            draft(graph, GFX942)
        return sum(entry.callcount for entry in profile.getstats())

    draft(built(shape, 2), GFX942)  # loads the engines
    assert calls(built(shape, 240)) < 3.6 * calls(built(shape, 80))


def test_every_process_writes_the_same_kernels():
    script = (
        "from hipserve.planner import draft; from hipserve.target import Target; from tests.cases.dag import dag;"
        "print([list(draft(dag(seed)[0], Target.named('gfx942')).sources) for seed in range(12)])"
    )
    root = os.path.join(os.path.dirname(__file__), "../..")
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], cwd=root, env=os.environ | {"PYTHONHASHSEED": seed})
        for seed in "12"
    )
    assert first == second


@pytest.mark.parametrize("mode", ["maxpool", "avgpool_exclude_padding"])
@pytest.mark.parametrize("image, window, padding", [((5, 6), (5, 6), 0), ((9, 8), (11, 3), 1), ((9, 8), (8, 8), 0)])
def test_pooling_with_a_lone_window(run_gpu, mode, image, window, padding):
    graph, dims, geometry = Graph(), (2, 3, *image), {"stride": 2, "padding": padding}
    y, index = graph.resample_fwd(graph.tensor("x", dims), mode, window, mode == "maxpool", **geometry)
    graph.resample_bwd(y.set_output(), mode, window, dims, index=index, **geometry).set_output()
    check(run_gpu, graph)


def test_the_gradient_of_global_pooling_visits_each_element_once():
    graph, dims = Graph(), (8, 16, 56, 56)
    graph.resample_bwd(graph.tensor("dy", (8, 16, 1, 1)), "avgpool_include_padding", 56, dims, stride=1).set_output()
    ((call,),) = (step.calls for step in draft(graph.validate(), GFX942).plan.steps)
    assert call.grid[0] * call.block <= np.prod(dims)


@pytest.mark.parametrize(
    "a, b", [((400, 3, 3), (400, 3, 3)), ((1, 5000), (5000, 1)), ((70, 90), (90, 1)), ((1, 90), (90, 70))]
)
def test_products_that_would_fill_no_tile_are_plain_sums(run_gpu, a, b):
    graph = Graph(io_data_type="bfloat16")
    graph.relu(graph.matmul(graph.tensor("a", a), graph.tensor("b", b))).set_output()
    assert all("tl.dot" not in source.text for source in run_gpu.draft(graph).sources.values())
    check(run_gpu, graph)


def test_the_pieces_of_a_wide_concat_share_a_launch():
    assert [len(step.calls) for step in draft(built(wide_concat, 24), GFX942).plan.steps] == [1]


MOVES = {
    "identity": lambda g, x: g.identity(x),
    "view": lambda g, x: g.view(x, (6, 36)),
    "concat": lambda g, x: g.concat([x, x], 1),
    "gather": lambda g, x: g.gather(x, g.scalar(0, "int32")),
    "copied-image": lambda g, x: g.conv_fprop(x, g.view(x, (8, 3, 3, 3))).set_data_type("float32"),
    "bundled-weights": lambda g, x: g.conv_fprop(x, g.view(x, (12, 2, 3, 3))).set_data_type("float32"),
}


@pytest.mark.parametrize("name", MOVES)
def test_moving_an_infinite_fp8_does_not_clamp_it(run_gpu, name):
    graph = Graph(io_data_type="fp8_e5m2", intermediate_data_type="fp8_e5m2")
    MOVES[name](graph, graph.tensor("x", (1, 6, 6, 6))).set_name("y").set_output()
    x = np.ones((1, 6, 6, 6), np.float32)
    x[0, 0, 0, 0] = np.inf
    y = run_gpu(graph.validate(), {"x": x.astype(graph.inputs[0].data_type.numpy)})["y"].astype(np.float32).ravel()
    assert (y[0], np.isfinite(y[-1])) == (np.inf, True)
