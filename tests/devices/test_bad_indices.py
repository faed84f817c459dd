"""An index out of range fails the request. The interpreter also proves that it touched no foreign memory."""

import numpy as np
import pytest

from hipserve.errors import InvalidRequest
from hipserve.graph import Graph
from hipserve.verify import random_inputs

FAR = 2**31 - 1


def fails(run, build, **given):
    graph = Graph(io_data_type="float32")
    build(graph, lambda name, *dims: graph.tensor(name, dims, data_type="int32")).set_output()
    inputs = random_inputs(graph.validate())
    inputs |= {name: np.reshape(values, inputs[name].shape) for name, values in given.items()}
    with pytest.raises(InvalidRequest):
        run(graph, inputs)


@pytest.mark.parametrize("index", [5, -6, FAR, -FAR])
def test_gather_and_scatter(run, index):
    fails(run, lambda g, ints: g.gather(g.tensor("x", (5, 3)), ints("i", 2)), i=[0, index])
    fails(run, lambda g, ints: g.scatter_add(g.tensor("x", (2, 3)), ints("i", 2), 0, (5, 3)), i=[0, index])


@pytest.mark.parametrize("index", [4, -2, FAR])
def test_pooling(run, index):
    def build(g, ints):
        return g.resample_bwd(g.tensor("dy", (1, 1, 2)), "maxpool", 2, index=ints("i", 1, 1, 2))

    fails(run, build, i=[0, index])


@pytest.mark.parametrize("offsets", [[0, 7], [-1, 2], [4, 2], [0, FAR], [-FAR, 0], [FAR, -FAR]])
def test_moe_offsets(run, offsets):
    def forward(g, ints):
        return g.moe_grouped_matmul(g.tensor("t", (1, 6, 4)), g.tensor("w", (2, 4, 3)), ints("o", 2, 1, 1))

    def backward(g, ints):
        return g.moe_grouped_matmul_bwd(g.tensor("d", (1, 6, 3)), g.tensor("t", (1, 6, 4)), ints("o", 2, 1, 1))

    fails(run, forward, o=offsets)
    fails(run, backward, o=offsets)


@pytest.mark.parametrize(
    "index, ks",
    [
        ([0, 1, 3], None),
        ([0, -1, 1], None),
        ([0, FAR, 1], None),
        ([0, 1, 2], [0, 0, 0]),
        ([0, FAR, 1], [0, 0, 0]),
        ([0, 0, 1], [0, 2, 0]),
        ([0, 1, 1], [0, -1, 0]),
        ([0, 1, 1], [0, 1, 1]),
    ],
)
def test_moe_routes(run, index, ks):
    def build(g, ints):
        routes = {"mode": "scatter", "token_ks": ints("ks", 1, 3, 1), "top_k": 2} if ks else {"mode": "gather"}
        tokens, weights = g.tensor("t", (1, 3, 4)), g.tensor("w", (2, 4, 3))
        output = g.moe_grouped_matmul(tokens, weights, ints("o", 2, 1, 1), token_index=ints("i", 1, 3, 1), **routes)
        return output.set_dim((1, 4, 3)) if ks else output

    fails(run, build, o=[0, 2], i=index, **({"ks": ks} if ks else {}))
