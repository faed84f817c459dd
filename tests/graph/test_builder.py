import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest

from hipserve.errors import InvalidGraph
from hipserve.graph import DataType, Graph, PointwiseMode
from hipserve.graph.ops.pointwise import ARITY
from tests.graph.samples import SAMPLES


def test_outputs_follow_the_layout_of_the_main_input():
    graph = SAMPLES["conv"]()
    (y,) = graph.outputs
    assert (y.dims, y.strides) == ((2, 6, 5, 7), (210, 1, 42, 6))
    assert graph.nodes[0].groups == 2


def test_setters_called_later_reach_what_depends_on_them():
    graph = Graph(io_data_type="float16", intermediate_data_type="float32")
    x = graph.tensor("x")
    total = graph.reduction(x, "add")
    flat = graph.view(total)
    y = graph.exp(flat).set_output(True)
    x.set_dim((2, 3, 4))
    total.set_dim((2, 3, 1))
    flat.set_dim((6,)).set_uid(1)
    assert graph.outputs == [y]
    assert (y.dims, y.data_type, total.data_type) == ((6,), DataType.HALF, DataType.FLOAT)
    assert flat.uid == 1 and len({tensor.uid for tensor in graph.tensors}) == 4

    flat.set_dim((3, 2)).set_output(True).set_data_type("float")
    assert graph.outputs == [flat, y]
    assert (y.dims, graph.nodes[1].strides) == ((3, 2), (2, 1))


def test_masks_are_boolean_and_statistics_float32():
    graph = Graph(io_data_type="bfloat16")
    x, scale = graph.tensor("x", (2, 4)), graph.tensor("scale", (4,))
    y, mean, _ = graph.layernorm(x, scale, scale, training=True)
    for tensor in (y, mean, graph.cmp_lt(x, 0)):
        tensor.set_output(True)
    assert [tensor.data_type.protocol for tensor in graph.outputs] == ["BF16", "FP32", "BOOL"]


def test_every_pointwise_mode_has_a_method():
    graph = Graph()
    x = graph.tensor("x", (2,))
    for mode, arity in ARITY.items():
        name = mode.name.lower().removesuffix("_fwd").removesuffix("_op").replace("_bwd", "_backward")
        getattr(graph, name)(*[x] * arity, axis=0).set_output(True)
    assert [node.operation for node in graph.ordered] == list(PointwiseMode)[1:]


def test_labels_are_unique_names_or_uids():
    graph = Graph()
    xs = [graph.tensor(name, (1,)) for name in ("a", "twice", "twice", "", "uid:1")]
    graph.concat(xs).set_output(True)
    assert [graph.label(x) for x in graph.inputs] == ["a", "uid:2", "uid:3", "uid:4", "uid:5"]


@pytest.mark.parametrize(
    "fields, band",
    [
        ({}, (None, None, False)),
        ({"left_bound": -1, "right_bound": 2**40}, (None, None, False)),
        ({"causal_mask": True, "left_bound": 1, "right_bound": 3}, (1, 0, False)),
        ({"causal_mask_bottom_right": True}, (None, 0, True)),
        ({"right_bound": 2, "diagonal_alignment": "bottom_right"}, (None, 2, True)),
    ],
)
def test_attention_band(fields, band):
    graph = Graph()
    x = graph.tensor("x", (1, 1, 8, 4))
    graph.sdpa(x, x, x, **fields)[0].set_output(True)
    assert graph.ordered[0].band == band


def test_derived_axes():
    axes = {name: SAMPLES[name]().ordered[0].axes for name in ("reduction", "layernorm", "rmsnorm")}
    assert axes == {"reduction": (0, 2), "layernorm": (1, 2), "rmsnorm": (2,)}


def test_data_types():
    assert {DataType.of(x) for x in ("BF16", "bfloat16", ml_dtypes.bfloat16, 3)} == {DataType.BFLOAT16}
    assert all(DataType.of(kind.numpy) is DataType.of(kind.protocol) is kind for kind in list(DataType)[1:])
    assert Graph().tensor(dim=(5,), data_type="fp6_e2m3").nbytes == 4
    assert Graph().tensor(dim=(2, 3), stride=(8, 2), data_type=np.uint16).nbytes == 26


def test_a_tensor_of_another_graph_is_refused():
    graph = Graph()
    graph.relu(Graph().tensor("x", (1,))).set_output(True)
    with pytest.raises(InvalidGraph, match=r'"x" .* belongs to another graph'):
        graph.validate()


def test_import_is_light():
    script = "import sys, hipserve.graph; assert not {'scipy', 'pydantic', 'torch', 'fastapi'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
