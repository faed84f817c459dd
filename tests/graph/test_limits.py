import json

import flatbuffers
import pytest

from hipserve.errors import InvalidGraph, TooLarge
from hipserve.graph import Graph, GraphLimits
from tests.graph.samples import SAMPLES, document


@pytest.mark.parametrize("encode", [Graph.serialize, Graph.to_json])
@pytest.mark.parametrize(
    "limit, enough", [("max_nodes", 3), ("max_tensors", 6), ("max_rank", 4), ("max_graph_bytes", 0)]
)
def test_a_limit_names_its_setting(encode, limit, enough):
    data = encode(SAMPLES["conv"]())
    enough = enough or len(data)
    Graph.deserialize(data, GraphLimits(**{limit: enough}))
    with pytest.raises(TooLarge, match=rf"the limit is {enough - 1} \(--{limit.replace('_', '-')}\)"):
        Graph.deserialize(data, GraphLimits(**{limit: enough - 1}))


@pytest.mark.parametrize("changes", [{"dims": [2**32, 2**32, 3]}, {"strides": [2**62, 1, 1]}])
def test_sizes_that_would_overflow(changes):
    graph = document("matmul")
    graph["tensors"][0] |= changes
    with pytest.raises(TooLarge, match=r"2\*\*48 elements"):
        Graph.deserialize(json.dumps(graph))


def test_nesting_counts_brackets_outside_strings_only():
    with pytest.raises(TooLarge, match="nests deeper"):
        Graph.deserialize('{"name": "\\\\", "nodes": ' + "[" * 100_000)
    graph = SAMPLES["matmul"]()
    graph.name = '\\"' + "[" * 100_000
    assert Graph.deserialize(graph.to_json()).name == graph.name


def test_json_that_is_far_larger_once_parsed():
    with pytest.raises(TooLarge, match=r"decodes to .*--max-graph-bytes"):
        Graph.deserialize('{"nodes": [' + "[]," * 10_000 + "[]]}", GraphLimits(max_graph_bytes=40_000))


@pytest.mark.parametrize("limits", [GraphLimits(), GraphLimits(max_graph_bytes=200_000)])
def test_shared_references_are_charged_each_time(limits):
    builder = flatbuffers.Builder()
    name = builder.CreateString("n" * 100_000)
    builder.StartObject(2)
    builder.PrependUOffsetTRelativeSlot(1, name, 0)
    tensor = builder.EndObject()
    builder.StartVector(4, 500, 4)
    for _ in range(500):
        builder.PrependUOffsetTRelative(tensor)
    tensors = builder.EndVector()
    builder.StartObject(5)
    builder.PrependUOffsetTRelativeSlot(4, tensors, 0)
    builder.Finish(builder.EndObject())
    with pytest.raises(TooLarge, match="--max-graph-bytes"):
        Graph.deserialize(builder.Output(), limits)


def test_long_json_that_is_cut_short_is_not_parsed():
    with pytest.raises(InvalidGraph, match="cut short: 2 of its brackets"):
        Graph.deserialize('{"nodes": [' + " " * 2**23)
