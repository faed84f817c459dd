"""The path for depthwise convolution with channels last, against PyTorch in float64."""

import numpy as np
import pytest
import torch

from hipserve.engines.layout import channels_last
from hipserve.graph import Graph
from hipserve.verify import compare, random_inputs
from tests.conftest import runner


@pytest.mark.parametrize("seed", range(24))
def test_all_three_directions(seed):
    rng, rank = np.random.default_rng(seed), 1 + seed % 3
    taps, stride, dilation, padding = (
        rng.integers(low, high, rank).tolist() for low, high in ((1, 4), (1, 3), (1, 3), (0, 2))
    )
    image, mode = (2, 24, *rng.integers(9, 13, rank).tolist()), ["cross_correlation", "convolution"][seed % 2]
    graph = Graph(io_data_type=["float32", "float16", "bfloat16", "float32"][seed % 4])
    x, w = graph.tensor("x", image, channels_last(image)), graph.tensor("w", (24, 1, *taps))
    window = {"stride": stride, "dilation": dilation, "padding": padding, "conv_mode": mode}
    y = graph.conv_fprop(x, w, **window).set_output().set_name("y")
    dy = graph.tensor("dy", y.dims, y.strides)
    graph.conv_dgrad(dy, w, image, **window).set_output().set_name("dx")
    graph.conv_wgrad(dy, x, w.dims, **window).set_output().set_name("dw")
    inputs = random_inputs(graph.validate(), seed)

    x, w, dy = (torch.from_numpy(inputs[name].astype(np.float64)).requires_grad_() for name in ("x", "w", "dy"))
    filters = w.flip(list(range(2, 2 + rank))) if mode == "convolution" else w
    y = torch.convolution(x, filters, None, stride, padding, dilation, False, [0] * rank, 24)
    exact = dict(zip(("y", "dx", "dw"), (y, *torch.autograd.grad(y, (x, w), dy)), strict=True))
    actual = runner("cpu")(graph, inputs)
    assert not compare(graph, {name: exact[name].detach().numpy().astype(actual[name].dtype) for name in exact}, actual)
