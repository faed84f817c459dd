"""The harness lays tensors out, and brings a bad index back as an error."""

import numpy as np
import pytest

from hipserve.errors import InvalidRequest
from hipserve.graph import Graph


def test_arrays_are_logical_whatever_the_strides(run):
    graph = Graph(io_data_type="float32")
    graph.relu(graph.tensor(name="x", dim=(2, 3), stride=(1, 4))).set_output(True).set_name("y").set_stride((1, 2))
    assert run(graph, {"x": [[1, -2, 3], [-4, 5, 6]]})["y"].tolist() == [[1, 0, 3], [0, 5, 6]]


def test_bad_index_fails_one_run_only(run):
    graph = Graph(io_data_type="float32")
    x, index = graph.tensor(name="x", dim=(3,)), graph.tensor(name="index", dim=(2,), data_type="int32")
    graph.gather(x, index, axis=0).set_output(True).set_name("y")
    with pytest.raises(InvalidRequest, match="index"):
        run(graph, {"x": np.arange(3), "index": [0, 3]})
    assert run(graph, {"x": np.arange(3), "index": [2, 0]})["y"].tolist() == [2, 0]
