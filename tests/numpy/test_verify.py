"""The judge must pass rounding and catch the ways in which kernels go wrong."""

import math

import numpy as np
import pytest

from hipserve.graph import Graph, Node, PointwiseMode
from hipserve.verify import compare, error, random_inputs, reference, suite

SUITE = suite()


def test_the_suite_has_every_node_type_and_pointwise_mode():
    nodes = [node for graph in SUITE.values() for node in graph.nodes]
    assert {type(node).__name__ for node in nodes} == {kind.__name__ for kind in Node.by_wire_name.values()} - {
        "CustomOp"
    }
    assert {node.op for node in nodes} >= {mode.name.lower() for mode in PointwiseMode if mode}


@pytest.mark.parametrize("name", SUITE)
def test_one_wrong_element_of_any_output_is_caught(name):
    graph = SUITE[name]
    expected = reference(graph, random_inputs(graph))
    assert error(graph, expected, expected) == 0
    for label, array in expected.items():
        values = array.astype(np.float64).ravel()
        assert not np.isnan(values).any()
        largest = np.abs(np.nan_to_num(values, neginf=0)).argmax()
        assert values[largest] != 0 or array.dtype == bool
        wrong = array.copy()
        wrong.flat[largest] = not values[largest] if array.itemsize == 1 else values[largest] * 0.85
        if "float8_e8m0" in array.dtype.name:
            wrong.flat[largest] = values[largest] * 4
        assert [mismatch.output for mismatch in compare(graph, expected, expected | {label: wrong})] == [label]


def product(data_type, depth):
    graph = Graph(io_data_type=data_type)
    graph.matmul(graph.tensor("a", (32, depth)), graph.tensor("b", (depth, 32))).set_output().set_name("c")
    inputs = random_inputs(graph)
    return graph, inputs, reference(graph, inputs)


def test_tf32_is_caught_where_float32_was_promised():
    graph, inputs, expected = product("float32", 4096)
    a, b = (((array.view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32) for array in inputs.values())
    assert not compare(graph, expected, {"c": inputs["a"] @ inputs["b"]})
    assert compare(graph, expected, {"c": a @ b})


@pytest.mark.parametrize("data_type", ["float16", "bfloat16"])
def test_narrow_partial_sums_and_a_lost_term_are_caught(data_type):
    graph, inputs, expected = product(data_type, 1024)
    a, b, dtype = inputs["a"].astype(np.float32), inputs["b"].astype(np.float32), inputs["a"].dtype
    partial = np.zeros((32, 32), dtype)
    for start in range(0, 1024, 64):
        partial = (partial + a[:, start : start + 64] @ b[start : start + 64]).astype(dtype)
    assert not compare(graph, expected, {"c": (a @ b).astype(dtype)})
    assert compare(graph, expected, {"c": partial})
    assert compare(graph, expected, {"c": (a[:, 1:] @ b[1:]).astype(dtype)})


def test_fp8_rounded_the_wrong_way_is_caught():
    graph = Graph()
    graph.identity(graph.tensor("x", (1000,))).set_output().set_name("y").set_data_type("fp8_e4m3")
    inputs = random_inputs(graph)
    expected = reference(graph, inputs)
    truncated = (inputs["x"].view(np.uint32) & 0xFFF00000).view(np.float32).astype(expected["y"].dtype)
    assert compare(graph, expected, {"y": truncated})


@pytest.mark.parametrize(
    ("wanted", "found", "passes"),
    [(np.nan, np.nan, True), (np.inf, np.inf, True), (np.nan, 1, False), (1, np.nan, False), (np.inf, 3e38, False)],
)
def test_nan_and_infinities_must_match(wanted, found, passes):
    graph = Graph()
    graph.exp(graph.tensor("x", (1,))).set_output().set_name("y")
    assert error(graph, {"y": np.float32([wanted])}, {"y": np.float32([found])}) == (0 if passes else math.inf)


def test_a_missing_or_misshapen_output_is_a_mismatch():
    graph, _, expected = product("float32", 4)
    assert "c: is missing" in str(*compare(graph, expected, {}))
    assert "has the shape (32,)" in str(*compare(graph, expected, {"c": expected["c"][0]}))


def test_inputs_follow_their_seed():
    graph = SUITE["attention_paged_bfloat16"]
    first, again, other = ([*map(np.ndarray.tobytes, random_inputs(graph, seed).values())] for seed in (1, 1, 2))
    assert first == again != other
