"""HIP_DIRECT. With no GPU, its source is also built for the host, where loops stand in for the grid."""

import ctypes
import shutil
import subprocess

import numpy as np
import pytest
import torch

from hipserve.engines.toolchain import compile_kernel
from hipserve.errors import UnsupportedGraph
from hipserve.graph import ConvMode, Graph
from hipserve.planner import Options, draft
from hipserve.target import TARGETS
from tests.conftest import require

ENGINE = "HIP_DIRECT"
ON_HOST = """
#define __global__
struct { long x; } blockIdx, threadIdx, blockDim{256};
%s
extern "C" void launch(long blocks, float** pointers) {
    for (blockIdx.x = 0; blockIdx.x < blocks; ++blockIdx.x)
        for (threadIdx.x = 0; threadIdx.x < blockDim.x; ++threadIdx.x) %s(%s);
}
"""


def ones_filter():
    graph = Graph(io_data_type="float32")
    x, w = graph.tensor(name="x", dim=(1, 1, 4, 4)), graph.tensor(name="w", dim=(1, 1, 3, 3))
    graph.conv_fprop(x, w).set_output(True).set_name("y")
    inputs = {"x": np.arange(1, 17, dtype="f4").reshape(x.dims), "w": np.ones(w.dims, "f4")}
    return graph, inputs, [[[[54, 63], [90, 99]]]]


def every_parameter():
    graph = Graph(io_data_type="float32")
    x = graph.tensor(name="x", dim=(3, 4, 11, 9), stride=(396, 1, 36, 4))
    w = graph.tensor(name="w", dim=(6, 2, 3, 2))
    y = graph.conv_fprop(
        x, w, pre_padding=(2, 0), post_padding=(1, 3), stride=(2, 1), dilation=(1, 3), conv_mode=ConvMode.CONVOLUTION
    )
    y.set_output(True).set_name("y")
    rng = np.random.default_rng(0)
    inputs = {tensor.name: rng.integers(-9, 9, tensor.dims).astype("f4") for tensor in (x, w)}
    padded = torch.nn.functional.pad(torch.tensor(inputs["x"]), (0, 3, 2, 1))
    expected = torch.conv2d(padded, torch.tensor(inputs["w"]).flip(2, 3), stride=(2, 1), dilation=(1, 3), groups=2)
    return graph, inputs, expected.numpy()


def relu():
    graph = Graph(io_data_type="float32")
    graph.relu(graph.tensor(name="x", dim=(2, 3), stride=(1, 2))).set_output(True).set_name("y").set_stride((3, 1))
    x = np.array([[-1, np.nan, 3], [np.inf, -np.inf, 0.5]], "f4")
    return graph, {"x": x}, [[0, np.nan, 3], [np.inf, 0, 0.5]]


each_case = pytest.mark.parametrize("case", [ones_filter, every_parameter, relu])


def drafted(graph, target="gfx942"):
    graph.validate()
    result = draft(graph, TARGETS[target], Options(engine=ENGINE))
    ((call,),) = (step.calls for step in result.plan.steps)
    return result.plan, call, result.sources[call.kernel]


def test_plan_has_one_thread_for_each_output_and_no_workspace():
    plan, call, _ = drafted(ones_filter()[0])
    assert (call.name, call.grid, call.block, plan.workspace_bytes) == ("conv_forward_naive_kernel", (1, 1, 1), 256, 0)
    assert drafted(every_parameter()[0])[1].grid == (-(-3 * 6 * 6 * 9 // 256), 1, 1)


@pytest.mark.parametrize("case", [every_parameter, relu])
@pytest.mark.parametrize("target", ["gfx90a", "gfx942", "gfx1100", "gfx1201", "sm_90"])  # HIP 6.3 predates gfx950
def test_real_compilers_take_it(hiprtc, case, target):
    _, call, source = drafted(case()[0], target)
    binary = compile_kernel(source, TARGETS[target])
    assert call.name.encode() in binary.image and binary.registers > 0 and binary.spilled_bytes == 0


@each_case
def test_source_is_right_on_the_host(case, tmp_path):
    require(shutil.which("c++"), "a C++ compiler")
    graph, inputs, expected = case()
    plan, call, source = drafted(graph)
    text = ON_HOST % (source.text, call.name, ", ".join(f"pointers[{arg.region}]" for arg in call.args))
    subprocess.run(["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "k.so"], input=text.encode(), check=True)
    arrays = [
        np.ndarray(port.dims, "f4", bytearray(port.nbytes), strides=[4 * stride for stride in port.strides])
        for port in plan.ports
    ]
    for port, array in zip(plan.ports, arrays, strict=True):
        array[...] = inputs.get(port.name, -1)
    pointers = (ctypes.c_void_p * len(arrays))(*[array.ctypes.data for array in arrays])
    ctypes.CDLL(tmp_path / "k.so").launch(ctypes.c_long(call.grid[0]), pointers)
    np.testing.assert_array_equal(arrays[-1], expected)


@pytest.mark.gpu
@each_case
def test_is_right_on_a_gpu(run_gpu, case):
    graph, inputs, expected = case()
    np.testing.assert_array_equal(run_gpu(graph, inputs, ENGINE)["y"], expected)


def test_declines_with_the_value_that_it_found():
    graph = Graph(io_data_type="float16")
    graph.relu(graph.tensor(name="x", dim=(4,))).set_output(True)
    with pytest.raises(UnsupportedGraph, match=r"takes FLOAT, and .*x.* is HALF"):
        drafted(graph)
