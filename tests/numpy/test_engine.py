"""The engine's side of its contract: what it declines, memory as clients see it, updates in place, and bad values."""

import ctypes
import subprocess
import sys

import numpy as np
import pytest

from hipserve.errors import InvalidRequest, UnsupportedGraph
from hipserve.graph import Graph
from hipserve.planner import Options, draft
from hipserve.target import Target
from hipserve.verify import compare, random_inputs, reference, suite
from tests.cases import attention, custom, moe, pooling, quantize


def test_it_declines_a_gpu():
    with pytest.raises(UnsupportedGraph, match="NUMPY: runs on the cpu device only, not on gfx942"):
        draft(suite()["relu_float32"], Target.named("gfx942"), Options(engine="NUMPY"))


def test_it_declines_a_foreign_custom_op(cpu):
    graph = Graph()
    graph.custom_op("acme.blur", [graph.tensor("x", (4,))])[0].set_dim((4,)).set_output()
    with pytest.raises(UnsupportedGraph, match=r"acme\.blur"):
        cpu.plan(graph)
    with pytest.raises(UnsupportedGraph, match=r"acme\.blur"):
        reference(graph, {"x": np.zeros(4)})


@pytest.mark.parametrize("name", suite())
def test_the_suite_passes(cpu, name):
    graph = suite()[name]
    inputs = random_inputs(graph)
    assert not compare(graph, reference(graph, inputs), cpu(graph, inputs))


def test_importing_the_engine_loads_no_scipy():
    code = "import sys, hipserve.engines.numpy; sys.exit('scipy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def output_memory(cpu, graph, inputs):
    drafted = cpu.draft(graph)
    with cpu.load(drafted.plan, drafted.sources) as resident:
        resident.upload(inputs)
        resident.run()
        return ctypes.string_at(resident.addresses[-1], drafted.plan.outputs[-1].nbytes)


@pytest.mark.parametrize(
    ("data_type", "values", "strides", "memory"),
    [
        ("int4", [1, -2, 7, -8], (1,), "e187"),
        ("int4", [1, 2, 3], (2,), "f1f2f3"),  # the gaps keep what they held
        ("fp4_e2m1", [0.5, 6, -1, 0], (1,), "710a"),
        ("fp6_e2m3", [0.125, 7.5, -0.125, 1], (1,), "c11722"),  # codes 1, 31, 33 and 8
    ],
)
def test_narrow_types_are_packed_from_the_lowest_bit(cpu, data_type, values, strides, memory):
    graph = Graph()
    graph.identity(graph.tensor("x", (len(values),))).set_output().set_data_type(data_type).set_stride(strides)
    assert output_memory(cpu, graph, {"x": values}).hex() == memory


def test_ragged_batches_lie_at_their_offsets(cpu):
    graph = Graph()
    offsets, ones = graph.tensor("offsets", (3, 1, 1, 1), data_type="int32"), graph.tensor("ones", (2, 1, 3, 2))
    o, _ = graph.sdpa(ones, graph.tensor("k", (2, 1, 1, 2)), graph.tensor("v", (2, 1, 1, 2)))
    o.set_output().set_ragged_offset(offsets, 2)
    inputs = {"offsets": [1, 2, 4], "ones": np.ones(12), "k": np.ones(4), "v": [1, 2, 3, 4]}
    memory = np.frombuffer(output_memory(cpu, graph, inputs), np.float32)
    np.testing.assert_array_equal(memory, [np.nan] * 2 + [1, 2, 3, 4, 3, 4] + [np.nan] * 4)


def test_padding_may_hold_nan(cpu):
    graph, inputs = attention.attention_backward(0, "float32", ["padding"])
    expected = reference(graph, inputs)
    for name, lengths in [*((name, "seq_len_q") for name in ("q", "o", "do")), *((n, "seq_len_kv") for n in "kv")]:
        padding = np.arange(inputs[name].shape[2])[:, None] >= inputs[lengths]
        inputs[name] = np.where(padding, np.nan, inputs[name])
    assert np.isnan(inputs["k"]).any() and np.isnan(inputs["q"]).any()
    assert not compare(graph, expected, cpu(graph, inputs))


def run_in_place(cpu, graph, inputs):
    """Give each output the memory of an input that it may share. Returns the outputs, and the names that shared."""
    drafted, shared = cpu.draft(graph), {}
    with cpu.load(drafted.plan, drafted.sources) as resident:
        for position, port in enumerate(drafted.plan.outputs, len(drafted.plan.inputs)):
            for source in port.in_place[:1]:
                resident.addresses[position] = resident.addresses[source]
                shared[port.name] = drafted.plan.inputs[source].name
        resident.binding = resident.loaded.bind(dict(enumerate(resident.addresses)))
        resident.upload(inputs)
        resident.enqueue()
        return resident.download(), shared


@pytest.mark.parametrize("data_type", ["float32", "bfloat16"])
@pytest.mark.parametrize("mode", ["add", "add_square", "gelu_bwd"])
def test_a_pointwise_output_may_be_its_input(cpu, mode, data_type):
    graph = Graph(io_data_type=data_type)
    graph.pointwise(mode, graph.tensor("x", (300, 301), (1, 300)), graph.tensor("y", (301,))).set_output().set_name("z")
    inputs = random_inputs(graph)
    outputs, shared = run_in_place(cpu, graph, inputs)
    assert shared == {"z": "x"}
    assert not compare(graph, reference(graph, inputs), outputs)


def test_an_input_that_is_also_read_transposed_is_not_overwritten(cpu):
    graph = Graph()
    x = graph.tensor("x", (4, 4))
    graph.add_square(x, graph.view(x, (4, 4), (1, 4))).set_output()
    assert cpu.plan(graph).outputs[0].in_place == ()


def test_running_statistics_update_in_place(cpu):
    graph = Graph()
    scale, bias, mean, variance = (graph.tensor(name, (1, 3, 1)) for name in ("scale", "bias", "mean", "variance"))
    running = {"prev_running_mean": mean, "prev_running_variance": variance, "momentum": 0.25}
    *_, next_mean, next_variance = graph.batchnorm(graph.tensor("x", (4, 3, 5)), scale, bias, **running)
    next_mean.set_output().set_name("next_mean")
    next_variance.set_output().set_name("next_variance")
    inputs = random_inputs(graph)
    outputs, shared = run_in_place(cpu, graph, inputs)
    assert shared == {"next_mean": "mean", "next_variance": "variance"}
    assert not compare(graph, reference(graph, inputs), outputs)


@pytest.mark.parametrize(
    ("case", "name", "value", "message"),
    [
        (lambda: custom.custom(2), "index", 100, "index holds 100"),
        (lambda: custom.custom(3), "index", 100, "index holds 100"),
        (lambda: pooling.pooling(3), "index", 126, "pooling index holds 126"),
        (lambda: quantize.quantize(0), "x", np.inf, "must be finite"),
        (lambda: quantize.quantize(0), "x", np.nan, "must be finite"),
        (lambda: moe.moe(0), "first_token_offset", -1, "first_token_offset holds -1"),
        (lambda: moe.moe(0), "first_token_offset", 999, "first_token_offset holds 999"),
        (lambda: moe.moe(3), "first_token_offset", 1, "first element of first_token_offset holds 1"),
        (lambda: moe.moe(1), "token_index", 999, "token_index holds 999"),
        (lambda: moe.moe(2), "token_ks", 3, "token_ks holds 3"),
        (lambda: moe.moe(6), "token_index", 0, "several tokens"),
        (lambda: attention.attention(1, None, ["padding"]), "seq_len_kv", 999, "seq_len_kv holds 999"),
        (lambda: attention.attention(1, None, ["padding"]), "seq_len_q", -1, "seq_len_q holds -1"),
        (lambda: attention.attention(1, None, ["paged"]), "page_table_v", -1, "page_table_v holds -1"),
        (lambda: attention.attention(1, None, ["ragged"]), "k_offsets", [0, 10**9], "ragged offsets reach|falls from"),
        (lambda: attention.attention(1, None, ["ragged"]), "o_offsets", [1, 0], "falls from 1 to 0"),
    ],
)
def test_a_value_out_of_range_fails_the_request(cpu, case, name, value, message):
    graph, inputs = case()
    inputs[name] = np.resize(value, inputs[name].shape).astype(inputs[name].dtype)
    for run in (cpu, reference):
        with pytest.raises(InvalidRequest, match=message):
            run(graph, inputs)


@pytest.mark.parametrize(
    ("data_type", "mode", "x", "y", "result_type", "expected"),
    [
        ("int32", "div", [7, -7, 7, -7, 5], [2, 2, -2, -2, 0], "int32", [3, -3, -3, 3, 0]),
        ("int32", "div", [7], [2], "float32", [3.5]),
        ("int64", "div", [-(2**63)], [-1], "int64", [-(2**63)]),
        ("int64", "add", [2**62 + 1], [2], "int64", [2**62 + 3]),
        ("int8", "add", [127], [1], "int8", [-128]),
        ("boolean", "add", [1], [1], "int32", [2]),
        ("float32", "mul", [1e10, -1e10, np.nan, -1.9], [1e10] * 3 + [1], "int64", [2**63 - 1, -(2**63), 0, -1]),
    ],
)
def test_integer_arithmetic(cpu, data_type, mode, x, y, result_type, expected):
    graph = Graph(io_data_type=data_type)
    result = graph.pointwise(mode, graph.tensor("x", (len(x),)), graph.tensor("y", (len(y),)))
    result.set_output().set_name("z").set_data_type(result_type)
    assert cpu(graph, {"x": x, "y": y})["z"].tolist() == expected


@pytest.mark.parametrize(("data_type", "value", "depth"), [("int8", 127, 4097), ("int32", 2**26 + 1, 3)])
def test_integer_products_are_exact(cpu, data_type, value, depth):
    graph = Graph(io_data_type=data_type, compute_data_type="float32")
    product = graph.matmul(graph.tensor("a", (1, depth)), graph.tensor("b", (depth, 1)))
    product.set_output().set_name("c").set_data_type("int64")
    assert cpu(graph, dict.fromkeys("ab", np.full(depth, value)))["c"].item() == value**2 * depth


def test_tensors_with_no_dims(cpu):
    graph = Graph(io_data_type="float16")
    graph.gelu(graph.add(graph.tensor("x", ()), graph.tensor("y", ()))).set_output().set_name("z").set_data_type("int4")
    graph.random(1, ()).set_output()
    inputs = {"x": np.float16(2), "y": np.float16(3.5)}
    assert cpu(graph, inputs)["z"] == 5
    assert not compare(graph, reference(graph, inputs), cpu(graph, inputs))


def test_an_infinity_in_a_depthwise_weight_gradient_reaches_only_its_taps(cpu):
    graph = Graph()
    dy, x = graph.tensor("dy", (1, 2, 8)), graph.tensor("x", (1, 2, 8))
    graph.conv_wgrad(dy, x, (2, 1, 3), padding=1).set_output().set_name("dw")
    dw = cpu(graph, {"dy": np.ones(16), "x": [1] * 7 + [np.inf] + [1] * 8})["dw"]
    assert dw.ravel().tolist() == [7, np.inf, np.inf, 7, 8, 7]
