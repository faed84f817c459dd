"""Each case makes one edit to a valid graph's JSON."""

import json

import pytest

from hipserve.errors import InvalidGraph
from hipserve.graph import Graph, row_major
from tests.graph.samples import SAMPLES, document


def edited(sample, target, changes):
    """`target` is a tensor's name, a node's position, or None for the graph. A uid may be given by its name."""
    graph = document(sample)
    tensors = {tensor["name"]: tensor for tensor in graph["tensors"]}
    place = graph if target is None else graph["nodes"][target] if isinstance(target, int) else tensors[target]
    if "dims" in changes:
        place["strides"] = row_major(changes["dims"])
    for key, value in changes.items():
        group = next((group for group in place.values() if isinstance(group, dict) and key in group), place)
        group[key] = tensors[value]["uid"] if key.endswith("_uid") and isinstance(value, str) else value
    return json.dumps(graph)


def data(**settings):
    return {"data": list(json.dumps(settings).encode())}


CASES = [
    ("conv", None, {"nodes": []}, "no nodes"),
    ("conv", None, {"is_override_shape_enabled": True}, "is_override_shape_enabled"),
    ("conv", None, {"min_required_engine_api_version": {"major": 2}}, "is 2.0.0; .* up to 1.4.0"),
    ("conv", "x", {"dims": [2, 4, 0, 8]}, r'"x" \(uid 0\) has dims \[2, 4, 0, 8\]; each must be at least 1'),
    ("conv", "x", {"strides": [1, 1]}, "need one each"),
    ("conv", "x", {"strides": [256, -1, 32, 4]}, "none negative"),
    ("conv", "x", {"virtual": True}, "no node writes it"),
    ("conv", "x", {"alignment": 12}, "power of two"),
    ("conv", "x", {"data_type": "float24"}, '"float24" is not a DataType; use one of float, half'),
    ("conv", "x", {"name": "\ud800"}, "valid Unicode"),
    ("conv", "x", {"uid": 2**63}, "needs an integer"),
    ("conv", "x", {"is_runtime_pass_by_value": True}, "must hold one element"),
    ("conv", "x", {"ragged_offset_multiplier": 2}, "1 with no ragged offset"),
    ("conv", "y", {"virtual": True}, "no output"),
    ("conv", "y", {"strides": [210, 1, 42, 5]}, "overlap"),
    ("conv", "y", {"strides": [0, 1, 42, 6]}, "overlap"),
    ("conv", "y", {"value_type": "Float32Value", "value": 1}, "passed by value"),
    ("conv", "w", {"dims": [6, 3, 3, 3]}, 'conv_fprop node "c" at position 0: w, .* must divide the 4 channels'),
    ("conv", "w", {"dims": [5, 2, 3, 3]}, "multiple of the 2 groups"),
    ("conv", "w", {"dims": [6, 2, 3, 10]}, "must hold a window"),
    ("conv", "bias", {"dims": [6]}, r"must broadcast to \[2, 6, 5, 7\]"),
    ("conv", 0, {"stride": [0, 1]}, r"stride is \[0, 1\]"),
    ("conv", 0, {"dilation": [1]}, "dilation has 1 entries; it needs 2"),
    ("conv", 0, {"pre_padding": [-1, 0]}, "pre_padding"),
    ("conv", 0, {"stride": [1, 1]}, r"it needs \[2, 6, 9, 7\]"),
    ("conv", 0, {"conv_mode": "UNSET"}, "conv_mode is UNSET"),
    ("conv", 0, {"w_tensor_uid": 77}, "w_tensor_uid is 77, but no tensor"),
    ("conv", 0, {"x_tensor_uid": None}, '"x_tensor_uid" is missing'),
    ("conv", 0, {"x_tensor_uid": "y"}, "on a cycle"),
    ("conv", 0, {"attributes": {"stride": [1, 1]}}, "stride is given twice"),
    ("conv", 0, {"type": "Softmax"}, 'type is "Softmax"; use one of'),
    ("conv", 1, {"out_0_tensor_uid": "y"}, "one writer"),
    ("conv", 1, {"in_1_tensor_uid": None}, "needs in_1"),
    ("conv", 2, {"in_1_tensor_uid": "bias"}, "in_1 is set"),
    ("conv", 2, {"relu_upper_clip": float("nan")}, "relu_upper_clip is NaN"),
    ("conv_gradients", "dx", {"dims": [2, 4, 12]}, r'dy, tensor "dy" .* needs \[2, 6, 4\]'),
    ("conv_gradients", "dw", {"dims": [6, 2]}, "rank 3"),
    ("pointwise", 1, {"axis_tensor_uid": 2}, "axis is 2; it must be from 0 to 1"),
    ("reduction", "y", {"dims": [2, 3, 4]}, "lowered to 1"),
    ("reduction", "y", {"dims": [1, 3, 2]}, "lowered to 1"),
    ("reduction", "y", {"dims": [3]}, "rank 3"),
    ("matmul", "b", {"dims": [2, 4, 5]}, "needs 3 rows"),
    ("matmul", "b", {"dims": [3, 3, 5]}, "must divide"),
    ("matmul", "c", {"dims": [2, 2, 5]}, r"needs \[4, 2, 5\]"),
    ("moe", "offsets", {"dims": [3, 1, 1]}, "multiple of the 2 experts"),
    ("moe", "index", {"data_type": "float"}, "needs INT32"),
    ("moe", "ks", {"dims": [1, 5, 1]}, r"needs \[1, 6, 1\]"),
    ("moe", 0, {"top_k": 0}, "top_k is 0"),
    ("moe", 0, {"mode": "none"}, "token_index is set"),
    ("batchnorm", "scale", {"dims": [3]}, r"needs \[1, 3, 1, 1\]"),
    ("batchnorm", "epsilon", {"dims": [2]}, "one element"),
    ("batchnorm", "epsilon", {"data_type": "int8"}, "INT8 cannot hold 0.25"),
    ("batchnorm", "epsilon", {"value": None}, "needs a number"),
    ("batchnorm", 0, {"peer_stats_tensor_uid": [1]}, "peer_stats"),
    ("batchnorm", 0, {"momentum_tensor_uid": None}, "needs momentum"),
    ("batchnorm", 0, {"prev_running_mean_tensor_uid": None}, "needs prev_running_mean"),
    ("batchnorm", 1, {"mean_tensor_uid": None}, "needs mean"),
    ("layernorm", 0, {"normalized_dim_count": 0}, "from 1 to 3"),
    ("layernorm", "bias", {"dims": [4]}, r"\[1, 3, 4\] or \[3, 4\]"),
    ("layernorm", "mean", {"dims": [1, 2]}, r"\[2, 1, 1\] or"),
    ("layernorm", "mean", {"data_type": "int32"}, "floating-point"),
    ("rmsnorm", "scale", {"dims": [1, 3, 1]}, "last extents"),
    ("rmsnorm", "scale", {"dims": [2, 1, 4]}, "last extents"),
    ("rmsnorm", "inv_rms", {"dims": [2, 3]}, r"needs \[2, 3, 1\]"),
    ("attention", "k", {"dims": [2, 3, 7, 8]}, "must divide the 4"),
    ("attention", "v", {"dims": [2, 2, 6, 8]}, r"needs \[2, 2, 7, 8\]"),
    ("attention", "mask", {"data_type": "boolean"}, "floating-point"),
    ("attention", "mask", {"dims": [7, 5]}, "must broadcast"),
    ("attention", "stats", {"dims": [2, 4, 7]}, r"needs \[2, 4, 5, 1\] or"),
    ("attention", "do", {"dims": [2, 4, 5, 4]}, "sdpa_backward node at position 1: do"),
    ("attention", "offsets", {"dims": [2, 1, 1, 1]}, r"needs INT32 or INT64 \[3, 1, 1, 1\]"),
    ("attention", "mask", {"ragged_offset_tensor_uid": "offsets"}, "attn_mask, .* is ragged"),
    ("attention", "stats", {"ragged_offset_tensor_uid": "offsets"}, "not virtual"),
    ("attention", 0, {"left_bound": -2}, "left_bound is -2"),
    ("attention", 0, {"causal_mask": True, "causal_mask_bottom_right": True}, "both set"),
    ("attention", 0, {"alibi_mask": True}, "top-left causal"),
    ("attention", 0, {"padding_mask": True}, "needs seq_len_q"),
    ("attention", 0, {"dropout_probability": 1}, "dropout_probability is 1.0"),
    ("attention", 0, {"seed_tensor_uid": None}, "needs seed"),
    ("attention", 0, {"cu_seq_len_q_tensor_uid": "offsets"}, "cu_seq_len_q_tensor_uid"),
    ("attention", 1, {"attn_mask_tensor_uid": None}, "dbias needs attn_mask"),
    ("paged_attention", "seq_len_q", {"dims": [3, 1, 1, 1]}, "one length for each batch"),
    ("paged_attention", "seq_len_kv", {"data_type": "int64"}, "needs INT32"),
    ("paged_attention", "page_table_k", {"dims": [2, 3]}, r"\[2, 1, pages, 1\]"),
    ("paged_attention", "page_table_v", {"dims": [2, 1, 2, 1]}, "enough pages"),
    ("paged_attention", "block_mask", {"dims": [2, 4, 1, 2]}, r"needs \[2, 4, 1, 1\]"),
    ("paged_attention", "sink", {"dims": [4]}, r"needs \[1, 4, 1, 1\]"),
    ("paged_attention", 0, {"attn_scale_value": 1}, "attn_scale_value is set"),
    ("paged_attention", 0, {"dropout_scale_tensor_uid": None}, "needs dropout_scale"),
    ("block_scale", "scale", {"dims": [1, 3]}, r"needs \[2, 3\]"),
    ("block_scale", 0, {"axis": -1}, "axis is -1"),
    ("block_scale", 1, {"block_size": [0, 1]}, "block_size is"),
    ("resample", "index", {"data_type": "uint8"}, "wider type: .* 256 elements"),
    ("resample", "index", {"data_type": "half"}, "an integer type"),
    ("resample", 0, {"resample_mode": "avgpool_include_padding"}, "index is set"),
    ("resample", 1, {"index_tensor_uid": None}, "needs index"),
    ("view", 0, data(offset=2, strides=[1, 6]), "reads element 24, .* ends at 23"),
    ("view", 0, data(strides=[-1, 6]), "strides is"),
    ("view", 0, {"data": [123]}, "malformed"),
    ("view", 0, {"input_tensor_uids": []}, "has 0 inputs; it needs x"),
    ("view", "y", {"data_type": "half"}, "needs FLOAT"),
    ("indexing", "seed", {"data_type": "int32"}, "needs INT64"),
    ("indexing", "index", {"data_type": "float"}, "an integer type"),
    ("indexing", "x", {"dims": [3, 6]}, r"needs \[3, 2\]"),
    ("indexing", "y", {"dims": [5, 8]}, r"needs \[5, 2, 3\]"),
    ("indexing", 2, data(axis=2), "axis is 2"),
    ("indexing", 2, data(), 'no "axis"'),
]


@pytest.mark.parametrize("sample, target, changes, cause", CASES, ids=[f"{case[0]}-{case[3]}" for case in CASES])
def test_refusals_name_their_cause(sample, target, changes, cause):
    with pytest.raises(InvalidGraph, match=cause):
        Graph.deserialize(edited(sample, target, changes))


def test_a_uid_names_one_tensor():
    graph = document("matmul")
    graph["tensors"].append(graph["tensors"][0] | {"name": "again"})
    with pytest.raises(InvalidGraph, match="have the same uid"):
        Graph.deserialize(json.dumps(graph))


def test_inputs_may_overlap_and_a_value_wins_over_flags():
    assert Graph.deserialize(edited("matmul", "a", {"strides": [0, 1, 1]})).inputs[0].nbytes == 16
    graph = Graph.deserialize(edited("batchnorm", "epsilon", {"is_runtime_pass_by_value": True, "virtual": True}))
    assert "epsilon" not in [tensor.name for tensor in graph.inputs]


def test_nodes_may_come_in_any_order():
    graph = SAMPLES["conv"]()
    graph.nodes.reverse()
    decoded = Graph.deserialize(graph.serialize())
    assert decoded.ordered == decoded.nodes[::-1]


def test_a_deep_graph_does_not_recurse():
    graph = Graph()
    y = graph.tensor("x", (2,))
    for _ in range(3000):
        y = graph.neg(y)
    y.set_output(True)
    graph.nodes.reverse()
    assert len(Graph.deserialize(graph.serialize()).ordered) == 3000


@pytest.mark.parametrize("op", ["max", "cmp_gt", "div"])
def test_uint64_is_never_ordered_as_if_it_were_signed(op):
    graph = Graph(io_data_type="uint64")
    with pytest.raises(InvalidGraph, match=r"UINT64.*convert it with identity"):
        getattr(graph, op)(graph.tensor("a", (2,)), graph.tensor("b", (2,))).set_output()
        graph.validate()
