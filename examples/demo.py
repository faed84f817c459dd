"""Convolution, bias and ReLU through a service on the best device of this machine."""

import statistics
import sys
import time

import hipserve
from hipserve import verify


def timed(work):
    began = time.perf_counter()
    return work(), time.perf_counter() - began


def median_seconds(work):
    return statistics.median(timed(work)[1] for _ in range(11))


graph = hipserve.Graph(io_data_type="float32")
x = graph.tensor(name="x", dim=(8, 16, 32, 32))
w = graph.tensor(name="w", dim=(32, 16, 3, 3))
bias = graph.tensor(name="bias", dim=(1, 32, 1, 1))
y = graph.relu(graph.add(graph.conv_fprop(x, w, padding=(1, 1)), bias)).set_output(True).set_name("y")
inputs = verify.random_inputs(graph)

with hipserve.local() as client:
    plan, build_seconds = timed(lambda: client.build(graph))
    print(plan)

    if mismatches := verify.compare(graph, verify.reference(graph, inputs), plan.execute(inputs)):
        sys.exit(f"wrong result: {mismatches[0]}")
    print("the result matches the float64 reference")

    resident = plan.bind({name: client.upload(array) for name, array in inputs.items()} | {"y": client.empty(like=y)})
    times = {
        f"build (cache {plan.cache})": build_seconds,
        "request, tensors sent and returned": median_seconds(lambda: plan.execute(inputs)),
        "request, tensors on the device": median_seconds(resident.execute),
        "kernels alone": resident.execute(timed=True).timings["device"],
    }
    for what, seconds in times.items():
        print(f"{what:<36}{1000 * seconds:10.3f} ms")
