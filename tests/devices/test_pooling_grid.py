"""3-D pooling over the grid that MIOpen tests, both ways, against PyTorch: to rounding error, with equal indices."""

import itertools
import math
import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from hipserve.errors import InvalidGraph
from hipserve.graph import DataType, Graph
from hipserve.graph.tensor import packed
from hipserve.verify import compare, random_inputs
from tests.conftest import device_names, runner

SHAPES = [(16, 64, 3, 4, 4), (16, 32, 4, 9, 9), (8, 512, 3, 14, 14), (8, 512, 4, 28, 28)]
WINDOWS = [(2, 2, 2), (3, 3, 3), (1, 2, 2)]
STRIDES = [(2, 2, 2), (1, 1, 1), (1, 2, 2)]
MODES = [
    *(("maxpool", index) for index in ("uint8", "uint16", "uint32", "uint64")),
    ("avgpool_exclude_padding", None),
    ("avgpool_include_padding", None),
]
LAYOUTS = {"NCDHW": (0, 1, 2, 3, 4), "NDHWC": (0, 2, 3, 4, 1)}
GRID = list(itertools.product(SHAPES, WINDOWS, STRIDES, [0, 1], MODES, LAYOUTS, ["float32", "float16", "bfloat16"]))
SAMPLE = {
    case
    for shape, count in zip(SHAPES, [18, 10, 2, 1], strict=True)
    for case in random.Random(1).sample([case for case in GRID if case[0] == shape], count)
}


def describe(case):
    return "-".join("_".join(str(n) for n in part if n) if isinstance(part, tuple) else str(part) for part in case)


def pytorch(x, dy, window, stride, padding, mode):
    """It pads by hand, since PyTorch allows no more padding than half a window."""
    x, sides = torch.from_numpy(x.astype(np.float64)).requires_grad_(), [padding] * 6
    results = {}
    if mode == "maxpool":
        y, places = F.max_pool3d(F.pad(x, sides, value=-math.inf), window, stride, return_indices=True)
        results["index"] = F.pad(torch.arange(x[0, 0].numel()).reshape(x.shape[2:]), sides, value=-1).flatten()[places]
        y = y.masked_fill(results["index"] < 0, torch.finfo(torch.float32).min)
    else:
        y = F.avg_pool3d(F.pad(x, sides), window, stride)
        if mode == "avgpool_exclude_padding":
            share = F.avg_pool3d(F.pad(torch.ones_like(x[:1, :1]), sides), window, stride)
            y = y / share.clamp(min=1 / math.prod(window))
    return results | {"y": y.detach(), "dx": torch.autograd.grad(y, x, torch.from_numpy(dy.astype(np.float64)))[0]}


def check(run, shape, window, stride, padding, mode, layout, data_type):
    (mode, index_type), graph, order = mode, Graph(io_data_type=data_type), LAYOUTS[layout]
    x, fields = graph.tensor("x", shape, packed(shape, order)), {"stride": stride, "padding": padding}
    y, index = graph.resample_fwd(x, mode, window, generate_index=bool(index_type), **fields)
    y.set_output().set_name("y")
    dy = graph.tensor("dy", y.dims, y.strides)
    graph.resample_bwd(dy, mode, window, shape, index=index, **fields).set_output().set_name("dx")
    if index:
        index.set_output().set_name("index").set_data_type(index_type)
        if np.iinfo(index_type).max <= math.prod(shape[2:]):
            with pytest.raises(InvalidGraph, match="a wider type"):
                graph.validate()
            return
    inputs = random_inputs(graph)
    exact, actual = pytorch(inputs["x"], inputs["dy"], window, stride, padding, mode), run(graph, inputs)
    with np.errstate(over="ignore"):
        expected = {name: array.numpy().astype(actual[name].dtype) for name, array in exact.items()}
    assert actual["y"].dtype == DataType.of(data_type).numpy
    assert not compare(graph, expected, actual)


def pytest_generate_tests(metafunc):
    """The interpreter is too slow for tensors of these sizes."""
    metafunc.parametrize("compiled_device", [name for name in device_names() if name != "interpreter"])


@pytest.mark.parametrize("case", sorted(SAMPLE, key=GRID.index), ids=describe)
def test_a_sample_of_the_grid(compiled_device, case):
    check(runner(compiled_device), *case)


@pytest.mark.exhaustive
@pytest.mark.timeout(1800)
@pytest.mark.parametrize("geometry", list(dict.fromkeys(case[:4] for case in GRID)), ids=describe)
def test_the_whole_grid(compiled_device, geometry):
    for case in GRID:
        if case[:4] == geometry:
            check(runner(compiled_device), *case)
