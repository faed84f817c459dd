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
# LLVM makes packed 16-bit sums of this one's window corners.
PACKED = (SHAPES[2], (2, 2, 2), (1, 1, 1), 1, ("maxpool", "uint16"), "NDHWC", "float32")
SAMPLE.add(PACKED)


def describe(case):
    return "-".join("_".join(str(n) for n in part if n) if isinstance(part, tuple) else str(part) for part in case)


def pytorch(x, dy, window, stride, padding, mode):
    """It pads by hand, since PyTorch allows no more padding than half a window."""
    device = "cuda" if torch.cuda.is_available() else "cpu"
    x, dy = (torch.from_numpy(array.astype(np.float32)).to(device).double() for array in (x, dy))
    x, sides, results = x.requires_grad_(), [padding] * 6, {}
    if mode == "maxpool":
        y, places = F.max_pool3d(F.pad(x, sides, value=-math.inf), window, stride, return_indices=True)
        positions = torch.arange(x[0, 0].numel(), device=device).reshape(x.shape[2:])
        results["index"] = F.pad(positions, sides, value=-1).flatten()[places]
        y = y.masked_fill(results["index"] < 0, torch.finfo(torch.float32).min)
    else:
        y = F.avg_pool3d(F.pad(x, sides), window, stride)
        if mode == "avgpool_exclude_padding":
            share = F.avg_pool3d(F.pad(torch.ones_like(x[:1, :1]), sides), window, stride)
            y = y / share.clamp(min=1 / math.prod(window))
    results |= {"y": y.detach(), "dx": torch.autograd.grad(y, x, dy)[0]}
    return {name: tensor.cpu().numpy() for name, tensor in results.items()}


def graph_of(shape, window, stride, padding, mode, layout, data_type):
    """None where the index type is too narrow, which must be refused."""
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
            return None
    return graph.validate()


def check(run, *cases):
    """The cases differ only in layout and index type, so they share their inputs and their right answer."""
    _, window, stride, padding, (mode, _), _, data_type = cases[0]
    if not (graphs := [graph for case in cases if (graph := graph_of(*case))]):
        return
    inputs, accepted = random_inputs(graphs[0]), None
    exact = pytorch(inputs["x"], inputs["dy"], window, stride, padding, mode)
    for graph in graphs:
        actual = run(graph, inputs)
        assert actual["y"].dtype == DataType.of(data_type).numpy
        if "index" in actual:
            assert np.array_equal(actual["index"], exact["index"].astype(actual["index"].dtype))
        if (bits := (actual["y"].tobytes(), actual["dx"].tobytes())) != accepted:
            with np.errstate(over="ignore"):
                assert not compare(graph, {name: exact[name].astype(actual[name].dtype) for name in exact}, actual)
            accepted = bits


def pytest_generate_tests(metafunc):
    """The interpreter is too slow for tensors of these sizes."""
    metafunc.parametrize("compiled_device", [name for name in device_names() if name != "interpreter"])


@pytest.mark.parametrize("case", sorted(SAMPLE, key=GRID.index), ids=describe)
def test_a_sample_of_the_grid(compiled_device, case):
    check(runner(compiled_device), case)


def problem(case):
    return (*case[:4], case[4][0], case[6])


@pytest.mark.exhaustive
@pytest.mark.parametrize("shared", list(dict.fromkeys(map(problem, GRID))), ids=describe)
def test_the_whole_grid(compiled_device, shared):
    check(runner(compiled_device), *(case for case in GRID if problem(case) == shared))
