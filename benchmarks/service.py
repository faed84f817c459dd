"""Times a float32 ReLU end to end on loopback, beside a hand-written FastAPI and PyTorch route and a bare echo.

python benchmarks/service.py [--device cuda:0] [--output benchmarks/results/service.json]
"""

import argparse
import json
import multiprocessing
import os
import platform
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from importlib.metadata import version
from pathlib import Path

import httpx
import numpy as np

import hipserve

HERE = Path(__file__).parent
SMALL, LARGE = 4 << 10, 64 << 20
CLIENTS, LOAD_SECONDS = 16, 2
ROUNDS = 5  # contenders take turns, so that a change in the machine meets them all


@contextmanager
def peer(name, device=""):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        command = [sys.executable, HERE / "service_peers.py", name, str(listener.fileno()), device]
        with subprocess.Popen(command, pass_fds=[listener.fileno()]) as process:
            try:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
            finally:
                process.kill()


def relu_graph(nbytes, count=1):
    graph = hipserve.Graph()
    for index in range(count):
        graph.relu(graph.tensor(f"x{index}", (nbytes // 4,))).set_output().set_name(f"y{index}")
    return graph


def random(nbytes):
    return np.random.default_rng(0).standard_normal(nbytes // 4, np.float32)


def check(x, y):
    if not np.array_equal(np.maximum(x, 0), y):
        sys.exit("wrong result")


def ours(client, x, **options):
    plan = client.build(relu_graph(x.nbytes))
    check(x, plan.execute({"x0": x})["y0"])
    return lambda: plan.execute({"x0": x}, **options)["y0"]


def naive(url, x):
    http = httpx.Client(base_url=url, timeout=120)

    def request():
        return np.frombuffer(http.post("/relu", content=x.tobytes()).content, np.float32)

    check(x, request())
    return request


def in_buffers(client, x, kind):
    plan, source, result = client.build(relu_graph(x.nbytes)), client.upload(x, kind=kind), client.empty(x, kind=kind)
    result.write(np.full_like(x, np.nan))
    plan.execute({"x0": source}, out={"y0": result})
    check(x, result.numpy())
    return lambda: plan.execute({"x0": source}, out={"y0": result})


def overhead_with_bound(client, count):
    """A request with `count` resident tensors, less the time of its kernels, which are more with more tensors."""
    x, plan = random(64), client.build(relu_graph(64, (count + 3) // 2))
    ports = [port for port in plan.inputs + plan.outputs if port.name not in ("x0", "y0")]
    binding = plan.bind({port.name: client.empty(port) for port in ports})

    def request():
        return binding.execute({"x0": x}, timed=True)

    return request, lambda outputs: outputs.timings["device"]


def medians(repeats, **contenders):
    """Microseconds. A contender is a request, or a request and a function that gives the part of it to leave out."""
    times = {name: [] for name in contenders}
    for _ in range(ROUNDS):
        for name, contender in contenders.items():
            request, excluded = contender if isinstance(contender, tuple) else (contender, lambda _: 0)
            for repeat in range(-max(repeats // 10, 1), repeats):
                began = time.perf_counter()
                result = request()
                if repeat >= 0:
                    times[name].append(time.perf_counter() - began - excluded(result))
    return {name: round(1e6 * statistics.median(each), 1) for name, each in times.items()}


def under_load(connect):
    """Microseconds for each request, over all clients."""
    context = multiprocessing.get_context("fork")
    start, counts = context.Barrier(CLIENTS), context.SimpleQueue()

    def client():
        request, count = connect(), 0
        start.wait(60)
        end = time.perf_counter() + LOAD_SECONDS
        while time.perf_counter() < end:
            request()
            count += 1
        counts.put(count)

    processes = [context.Process(target=client) for _ in range(CLIENTS)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    if any(process.exitcode for process in processes):
        sys.exit("a client failed")
    return round(1e6 * LOAD_SECONDS / sum(counts.get() for _ in processes), 1)


def measure(client, unix_client, naive_url, echo_url):
    x, big, echo = random(SMALL), random(LARGE), hipserve.Client(echo_url).session.transport
    load = under_load(lambda: ours(hipserve.Client(client.url), x)), under_load(lambda: naive(naive_url, x))
    small = medians(
        400,
        ours=ours(client, x),
        unix=ours(unix_client, x),
        parsed=ours(client, x, queue_timeout=60),  # a request with a timeout never takes the short cut for repeats
        naive=naive(naive_url, x),
        echo=lambda: echo.exchange("POST", "/", [x.data.cast("B")]),
    )
    large = medians(2, ours=ours(client, big), unix=ours(unix_client, big), naive=naive(naive_url, big))
    near = medians(40, shared=in_buffers(client, big, "shared"), resident=in_buffers(client, big, "device"))
    bound = medians(40, few=overhead_with_bound(client, 3), many=overhead_with_bound(client, 1000))
    return [
        {"name": "small", "ours": small["ours"], "peers": {"naive": small["naive"], "echo": small["echo"]}},
        {"name": "large", "ours": large["ours"], "peers": {"naive": large["naive"]}},
        {"name": "shared", "ours": near["shared"], "peers": {"naive": large["naive"]}},
        {"name": "resident", "ours": near["resident"], "peers": {"small": small["ours"]}},
        {"name": "load", "ours": load[0], "peers": {"naive": load[1]}},
        {"name": "small-parsed", "ours": small["parsed"], "peers": {"naive": small["naive"], "echo": small["echo"]}},
        {"name": "small-unix", "ours": small["unix"], "peers": {"small": small["ours"]}},
        {"name": "large-unix", "ours": large["unix"], "peers": {"large": large["ours"]}},
        {"name": "bound-1000", "ours": bound["many"], "peers": {"bound-3": bound["few"]}},
    ]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--output", type=Path, default=HERE / "results/service.json")
    arguments = parser.parse_args()
    with ExitStack() as stack:
        cache = stack.enter_context(tempfile.TemporaryDirectory())
        client = stack.enter_context(hipserve.local(arguments.device, cache_dir=cache, unix_socket=f"{cache}/socket"))
        device = client.devices()[0]
        naive_url = stack.enter_context(peer("naive", device.name.replace("hip", "cuda")))  # PyTorch's name for both
        cases = measure(client, hipserve.Client(f"unix://{cache}/socket"), naive_url, stack.enter_context(peer("echo")))
    versions = {"python": platform.python_version()} | {name: version(name) for name in ("torch", "uvicorn", "httpx")}
    results = {"device": device.product, "cores": len(os.sched_getaffinity(0)), "versions": versions, "cases": cases}
    arguments.output.write_text(json.dumps(results, indent=1) + "\n")
    for case in cases:
        peers = (f"{name} {time:.0f} ({time / case['ours']:.1f}x)" for name, time in case["peers"].items())
        print(f"{case['name']:<11}{case['ours']:10.0f} us   {', '.join(peers)}")


if __name__ == "__main__":
    main()
