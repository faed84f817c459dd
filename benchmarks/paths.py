"""Times the ways into the service that have no peer: each command, encoding and route, at one size and at ten times it.

python benchmarks/paths.py [WORD...] [--device cuda:0] [--output benchmarks/results/paths.json]
"""

import argparse
import itertools
import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from importlib.metadata import version
from pathlib import Path

import numpy as np
import safetensors.numpy

import hipserve
from hipserve import Graph

SECONDS = 0.4  # for each figure, after which no further run starts
CASES = {}
names = map(str, itertools.count())


def case(name, usual=None, unit=""):
    """Registers a function of the bench and a size, which prepares and returns what is to be timed."""
    return lambda prepare: CASES.setdefault(name, (prepare, usual, unit))[0]


class Bench:
    def __init__(self, client, folder):
        self.client, self.folder, self.device = client, folder, client.devices()[0].name
        self.held = []  # the client frees a buffer that nothing refers to

    def request(self, method, target, body=b"", headers={}):  # noqa: B006
        return partial(self.client.session.request, method, target, [body], headers)

    def file(self, graph):
        path = self.folder / f"{next(names)}.json"
        path.write_text(graph.to_json())
        return path

    def python(self, *arguments):
        return partial(subprocess.run, [sys.executable, *arguments], check=True, capture_output=True)

    def command(self, *arguments):
        return self.python("-m", "hipserve", *arguments)


def layers(nodes, name=""):
    """A running sum of products with a bias and an activation. A new name makes a new plan."""
    graph = Graph(name)
    x = y = graph.tensor("x", (1, 3, 7))
    for layer in range(nodes // 4):
        w, b = graph.tensor(f"w{layer}", (1, 7, 7)), graph.tensor(f"b{layer}", (7,))
        y = graph.add(y, graph.sigmoid(graph.add(graph.matmul(x, w), b)))
    y.set_output().set_name("y")
    return graph


def copies(count, elements=5, name=""):
    graph = Graph(name)
    for index in range(count):
        graph.neg(graph.tensor(f"x{index}", (elements,))).set_output().set_name(f"y{index}")
    return graph


def arrays(plan):
    return {port.name: np.random.default_rng(0).standard_normal(port.shape, np.float32) for port in plan.inputs}


case("import hipserve")(lambda bench, _: bench.python("-c", "import hipserve"))
case("hipserve --help")(lambda bench, _: bench.command("--help"))
case("hipserve doctor")(lambda bench, _: bench.command("doctor", f"--device={bench.device}"))


@case("start, be ready and stop")
def _(bench, _):
    return lambda: hipserve.local(bench.device).close()


@case("hipserve convert", 200, "nodes")
def _(bench, nodes):
    return bench.command("convert", bench.file(layers(nodes)), bench.folder / "converted")


@case("hipserve plan", 200, "nodes")
def _(bench, nodes):
    return bench.command("plan", bench.file(layers(nodes)), f"--target={bench.client.devices()[0].target}")


for word in ("run", "verify", "bench"):

    @case(f"hipserve {word} --url", 100, "nodes")
    def _(bench, nodes, word=word):
        return bench.command(word, bench.file(layers(nodes)), f"--url={bench.client.url}")


case("build a graph", 1000, "nodes")(lambda _, nodes: partial(layers, nodes))
case("serialize", 1000, "nodes")(lambda _, nodes: layers(nodes).serialize)
case("to_json", 1000, "nodes")(lambda _, nodes: layers(nodes).to_json)
case("deserialize", 1000, "nodes")(lambda _, nodes: partial(Graph.deserialize, layers(nodes).serialize()))
case("deserialize JSON", 1000, "nodes")(lambda _, nodes: partial(Graph.deserialize, layers(nodes).to_json()))


@case("POST /v2/plans, new", 500, "nodes")
def _(bench, nodes):
    graph = layers(nodes, "0" * 8).serialize()
    return lambda: bench.request("POST", "/v2/plans", graph.replace(b"0" * 8, next(names).zfill(8).encode()))()


@case("POST /v2/plans, cached", 500, "nodes")
def _(bench, nodes):
    return bench.request("POST", "/v2/plans", layers(nodes).serialize())


@case("POST /v2/engines/query", 500, "nodes")
def _(bench, nodes):
    return bench.request("POST", "/v2/engines/query", layers(nodes).serialize())


for route in ("plans", "models"):

    @case(f"GET /v2/{route}/{{id}}", 500, "nodes")
    def _(bench, nodes, route=route):
        return bench.request("GET", f"/v2/{route}/{bench.client.build(layers(nodes)).id}")


@case("GET /v2/plans", 20, "plans")
def _(bench, count):
    for plan in bench.client.session.get("/v2/plans", list):
        bench.request("DELETE", f"/v2/plans/{plan['id']}")()
    for _ in range(count):
        bench.client.build(layers(20, next(names)))
    return bench.request("GET", "/v2/plans")


@case("build and DELETE /v2/plans/{id}", 100, "nodes")
def _(bench, nodes):
    graph = layers(nodes, "dropped").serialize()
    return lambda: bench.request("DELETE", f"/v2/plans/{bench.client.build(graph).id}")()


def execution(bench, graph):
    plan = bench.client.build(graph)
    return partial(plan.execute, arrays(plan))


def json_inference(bench, graph):
    plan = bench.client.build(graph)
    inputs = [
        {"name": name, "datatype": "FP32", "shape": array.shape, "data": array.tolist()}
        for name, array in arrays(plan).items()
    ]
    return bench.request("POST", f"/v2/models/{plan.id}/infer", json.dumps({"inputs": inputs}).encode())


def one_shot(bench, graph):
    parts = {b"graph": graph.serialize(), b"inputs": safetensors.numpy.save(arrays(bench.client.build(graph)))}
    line = b"--" + os.urandom(16).hex().encode()
    head = b'%s\r\ncontent-disposition: form-data; name="%s"\r\n\r\n'
    body = b"".join(head % (line, name) + part + b"\r\n" for name, part in parts.items()) + line + b"--\r\n"
    headers = {"content-type": f"multipart/form-data; boundary={line[2:].decode()}"}
    return bench.request("POST", "/v2/execute", body, headers)


for name, prepare, elements in (
    ("infer, binary", execution, 2_000_000),
    ("infer, JSON", json_inference, 100_000),
    ("POST /v2/execute", one_shot, 2_000_000),
):
    case(f"{name}, one tensor", elements, "floats")(lambda bench, n, prepare=prepare: prepare(bench, copies(1, n)))
    case(f"{name}, many tensors", 200, "inputs")(lambda bench, n, prepare=prepare: prepare(bench, copies(n)))


@case("infer, JSON that is cut short", 6_000_000, "bytes")
def _(bench, nbytes):
    target = f"/v2/models/{bench.client.build(copies(1)).id}/infer"
    body = b'{"inputs": [{"name": "x0", "datatype": "FP32", "shape": [5], "data": [' + b"1," * (nbytes // 2)
    return partial(bench.client.session.transport.exchange, "POST", target, [body])


@case("infer, submitted at once", 300, "requests")
def _(bench, count):
    plan = bench.client.build(copies(1))
    inputs = arrays(plan)
    return lambda: [future.result() for future in [plan.submit(inputs) for _ in range(count)]]


def resident(bench, count):
    plan = bench.client.build(copies(count))
    return plan, *({port.name: bench.client.empty(port) for port in ports} for ports in (plan.inputs, plan.outputs))


@case("infer, buffers", 200, "inputs")
def _(bench, count):
    plan, inputs, outputs = resident(bench, count)
    return partial(plan.execute, inputs, outputs)


@case("POST /v2/plans/{id}/bindings", 200, "inputs")
def _(bench, count):
    plan, inputs, outputs = resident(bench, count)
    return partial(plan.bind, inputs | outputs)


@case("POST and DELETE /v2/buffers", 8_000_000, "bytes")
def _(bench, nbytes):
    return lambda: bench.client.empty(nbytes=nbytes).free()


@case("PUT /v2/buffers/{id}", 8_000_000, "bytes")
def _(bench, nbytes):
    return partial(bench.client.empty(nbytes=nbytes).write, os.urandom(nbytes))


case("GET /v2/buffers/{id}", 8_000_000, "bytes")(lambda bench, nbytes: bench.client.empty(nbytes=nbytes).read)


@case("GET /v2/buffers", 300, "buffers")
def _(bench, count):
    bench.held += [bench.client.empty(nbytes=100) for _ in range(count)]
    return bench.request("GET", "/v2/buffers")


# Last, when /metrics has a series for every route.
for target in ("/v2", "/v2/health/live", "/v2/health/ready", "/v2/engines", "/v2/devices", "/openapi.json", "/metrics"):
    case(f"GET {target}")(lambda bench, _, target=target: bench.request("GET", target))


def median_seconds(work, runs, seconds):
    """Of that many runs, or of those that start within `seconds`."""
    times = []
    while len(times) < runs and sum(times) < seconds:
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return statistics.median(times)


def milliseconds(bench, prepare, size):
    """The median, after a first run that fills the caches."""
    work = prepare(bench, size)
    work()
    bench.client.keeper.sweep()
    median = median_seconds(work, 50, SECONDS)
    bench.held.clear()
    return round(1000 * median, 2)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="Only the cases whose names hold one. No file is written.")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--output", type=Path, default=Path(__file__).parent / "results/paths.json")
    arguments, cases = parser.parse_args(), []
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed package has its bytecode
        os.environ.update(HIPSERVE_CACHE_DIR=f"{folder}/cache", PYTHONPYCACHEPREFIX=f"{folder}/bytecode")
        client = stack.enter_context(hipserve.local(arguments.device))
        bench, product = Bench(client, Path(folder)), client.devices()[0].product
        for name, (prepare, usual, unit) in CASES.items():
            if any(word in name for word in arguments.words or [""]):
                times = [milliseconds(bench, prepare, size) for size in ((usual, 10 * usual) if usual else (None,))]
                cases.append({"name": name, "size": usual, "unit": unit, "milliseconds": times})
                print(f"{name:<40}{usual or '':>9} {unit:<8}", *(f"{each:10.2f}" for each in times), flush=True)
    versions = {"python": platform.python_version()} | {name: version(name) for name in ("numpy", "uvicorn")}
    results = {"device": product, "cores": len(os.sched_getaffinity(0)), "versions": versions, "cases": cases}
    if not arguments.words:
        arguments.output.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
