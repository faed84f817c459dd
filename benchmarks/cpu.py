"""The NUMPY engine against PyTorch on the CPU, and how planning time grows with a graph's size.

    python -m benchmarks.cpu [--threads N] [--only TEXT]

Times are the best of several runs, in float32. Results go to benchmarks/results/cpu.json.
"""

import argparse
import ctypes
import json
import platform
import time
import tracemalloc
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from threadpoolctl import threadpool_limits

from hipserve.graph import Graph
from hipserve.graph.tensor import packed
from hipserve.planner import draft
from hipserve.target import Target
from hipserve.verify import random_inputs
from tests.harness import Runner

RESULTS = Path(__file__).parent / "results/cpu.json"
M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4

# x, w, stride, padding
CONVOLUTIONS = {
    "stem 7x7": ((8, 3, 224, 224), (64, 3, 7, 7), 2, 3),
    "3x3 at 56": ((8, 64, 56, 56), (64, 64, 3, 3), 1, 1),
    "3x3 at 28, stride 2": ((8, 128, 56, 56), (128, 128, 3, 3), 2, 1),
    "3x3 at 7": ((8, 512, 7, 7), (512, 512, 3, 3), 1, 1),
    "1x1 at 56": ((8, 64, 56, 56), (256, 64, 1, 1), 1, 0),
    "grouped 3x3": ((8, 256, 28, 28), (256, 8, 3, 3), 1, 1),
    "depthwise 3x3": ((8, 144, 56, 56), (144, 1, 3, 3), 1, 1),
    "one 1024x1024 image": ((1, 32, 1024, 1024), (32, 32, 3, 3), 1, 1),
    "3x3x3": ((2, 32, 8, 28, 28), (64, 32, 3, 3, 3), 1, 1),
}
MATMULS = {
    "2048 cubed": ((2048, 2048), (2048, 2048)),
    "linear layer": ((8, 128, 768), (1, 768, 3072)),
    "batched": ((96, 128, 64), (96, 64, 128)),
    "one row": ((1, 4096), (4096, 4096)),
}
# q, k and v, causal
ATTENTIONS = {
    "128 tokens": ((8, 12, 128, 64), (8, 12, 128, 64), False),
    "1024 tokens, causal": ((2, 12, 1024, 64), (2, 12, 1024, 64), True),
    "8192 tokens, causal": ((1, 2, 8192, 128), (1, 2, 8192, 128), True),
    "decoding, grouped": ((8, 32, 1, 128), (8, 8, 2048, 128), False),
}


def convolution(x, w, stride, padding, direction, channels_last):
    """Like the other builders: a graph's outputs, and a function from its inputs to the same work in PyTorch."""
    graph, rank, window = Graph(), len(x) - 2, {"stride": stride, "padding": padding}
    y = (x[0], w[0], *((n + 2 * padding - r) // stride + 1 for n, r in zip(x[2:], w[2:], strict=True)))
    order = (0, *range(2, len(x)), 1) if channels_last else range(len(x))
    options = [stride] * rank, [padding] * rank, [1] * rank, False, [0] * rank, x[1] // w[1]

    def given(name, dims):
        return graph.tensor(name, dims, packed(dims, order))

    def baseline(arrays):
        tensors = {name: arrays.get(name, torch.empty_permuted(dims, tuple(order))) for name, dims in shapes.items()}
        if direction == "fprop":
            return lambda: torch.convolution(tensors["x"], tensors["w"], None, *options)
        wanted = direction == "dgrad", direction == "wgrad", False
        return lambda: torch.ops.aten.convolution_backward(*tensors.values(), None, *options, wanted)

    shapes = {"dy": y, "x": x, "w": w}
    if direction == "fprop":
        graph.conv_fprop(given("x", x), given("w", w), **window).set_output()
    elif direction == "dgrad":
        graph.conv_dgrad(given("dy", y), given("w", w), x, **window).set_output()
    else:
        graph.conv_wgrad(given("dy", y), given("x", x), w, **window).set_output()
    return graph, baseline


def matmul(a, b):
    graph = Graph()
    graph.matmul(graph.tensor("a", a), graph.tensor("b", b)).set_output()
    return graph, lambda arrays: lambda: arrays["a"] @ arrays["b"].squeeze(0)


def attention(q, kv, causal, backward):
    graph = Graph()
    operands = [graph.tensor("q", q), graph.tensor("k", kv), graph.tensor("v", kv)]
    if backward:
        saved = [graph.tensor("o", q), graph.tensor("do", q), graph.tensor("stats", (*q[:3], 1))]
        for gradient in graph.sdpa_backward(*operands, *saved, causal_mask=causal):
            gradient.set_output()
    else:
        graph.sdpa(*operands, causal_mask=causal)[0].set_output()

    def baseline(arrays):
        qkv = [arrays[name].requires_grad_(backward) for name in "qkv"]

        def forward():
            return F.scaled_dot_product_attention(*qkv, is_causal=causal, enable_gqa=True)

        o = forward()
        return (lambda: torch.autograd.grad(o, qkv, arrays["do"], retain_graph=True)) if backward else forward

    return graph, baseline


def workloads():
    for name, shape in CONVOLUTIONS.items():
        for direction in ("fprop", "dgrad", "wgrad"):
            for layout, channels_last in (("channels first", False), ("channels last", True)):
                yield f"conv {direction}, {name}, {layout}", convolution(*shape, direction, channels_last)
    for name, shape in MATMULS.items():
        yield f"matmul, {name}", matmul(*shape)
    for name, shape in ATTENTIONS.items():
        yield f"attention, {name}", attention(*shape, backward=False)
        yield f"attention backward, {name}", attention(*shape, backward=True)


def best(function, clock, runs=4):
    times = []
    for _ in range(runs):
        start = clock()
        function()
        times.append(clock() - start)
    return min(times)


def measure(runner, graph, baseline, clock):
    inputs, drafted = random_inputs(graph), runner.draft(graph)
    with runner.load(drafted.plan, drafted.sources) as resident:
        resident.upload(inputs)
        ours = best(resident.enqueue, clock)
        tracemalloc.start()  # NumPy reports its arrays to it
        resident.enqueue()
        temporary = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    arrays = {
        t.name: torch.empty_strided(t.dims, t.strides).copy_(torch.from_numpy(inputs[t.name])) for t in graph.inputs
    }
    theirs, tensors = best(baseline(arrays), clock), sum(port.nbytes for port in drafted.plan.ports)
    figures = {"numpy_ms": ours * 1e3, "pytorch_ms": theirs * 1e3, "ratio": ours / theirs}
    figures |= {"tensors_mb": tensors / 1e6, "peak_mb": (tensors + temporary) / 1e6}
    return {name: round(value, 2) for name, value in figures.items()}


def chain(nodes):
    """Residual blocks of five nodes, each with its own weights."""
    graph = Graph()
    x = graph.tensor("x", (16, 64))
    for _ in range(nodes // 5):
        hidden = graph.relu(graph.add(graph.matmul(x, graph.tensor(dim=(64, 64))), graph.tensor(dim=(64,))))
        x = graph.add(x, graph.mul(hidden, 0.5))
    x.set_output()
    return graph


def planning(nodes):
    data, cpu = chain(nodes).serialize(), Target.named("cpu")
    seconds = best(lambda: draft(Graph.deserialize(data), cpu), time.process_time, runs=2)
    return {"nodes": nodes, "seconds": round(seconds, 3)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", help="run the rows whose name has this text, and save nothing")
    options = parser.parse_args()
    # PyTorch allocates its outputs in each run. Keep freed memory mapped, so that it pays for no page faults.
    for parameter, value in ((M_TRIM_THRESHOLD, 2**31 - 1), (M_MMAP_MAX, 0)):
        ctypes.CDLL(None).mallopt(parameter, value)
    torch.set_num_threads(options.threads)
    threadpool_limits(options.threads)
    # With one thread, CPU time leaves out what other processes take.
    clock = time.process_time if options.threads == 1 else time.perf_counter
    runner, rows = Runner("cpu"), {}
    for name, (graph, baseline) in workloads():
        if (options.only or "") in name:
            rows[name] = measure(runner, graph, baseline, clock)
            print(f"{name:58}", *(f"{key} {value:<8}" for key, value in rows[name].items()), flush=True)
    if (options.only or "") in "planning":
        print("planning", plans := [planning(nodes) for nodes in (500, 5000, 50000)])
    if not options.only:
        versions = {"python": platform.python_version(), "numpy": np.__version__, "torch": torch.__version__}
        processor = Path("/proc/cpuinfo").read_text().partition("model name")[2].splitlines()[0].strip("\t :")
        report = {"processor": processor, "threads": options.threads, **versions, "kernels": rows, "planning": plans}
        RESULTS.parent.mkdir(exist_ok=True)
        RESULTS.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
