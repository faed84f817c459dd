"""Times each node family from host memory to host memory: over plain HTTP, by the client and by `hipserve run`.

It takes a tiny, an odd and a large case of each, and writes the figures as JSON. Times are microseconds.
"""

import argparse
import http.client
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import safetensors.torch
import torch

import hipserve
from benchmarks.kernels import timing, width
from benchmarks.kernels.case import build
from benchmarks.paths import median_seconds
from hipserve.client.layout import as_array

RUNS, SECONDS = 20, 0.1  # whichever is reached first


def over_http(url, plan, tensors):
    """With nothing but the standard library."""
    inputs = [
        {
            "name": port.name,
            "datatype": port.datatype,
            "shape": port.shape,
            "parameters": {"binary_data_size": tensors[port.name].nbytes},
        }
        for port in plan.inputs
    ]
    head = json.dumps({"inputs": inputs, "parameters": {"binary_data_output": True}}).encode()
    body = b"".join([head, *(as_array(tensors[port.name]).tobytes() for port in plan.inputs)])
    connection = http.client.HTTPConnection(url.removeprefix("http://"))

    def request():
        connection.request("POST", f"/v2/models/{plan.id}/infer", body, {"Inference-Header-Content-Length": len(head)})
        reply = connection.getresponse()
        assert reply.read() and reply.status == 200

    request()
    return request


def by_command(url, graph, tensors, folder):
    (folder / "graph").write_bytes(graph.serialize())
    safetensors.torch.save_file(tensors, folder / "inputs")
    options = f"--inputs={folder}/inputs", f"--output={folder}/outputs", f"--url={url}"
    command = [sys.executable, "-m", "hipserve", "run", folder / "graph", *options]
    return lambda: subprocess.run(command, check=True, capture_output=True)


def eager(case, hosted, device):
    """In this process, with no service at all."""

    def round_trip():
        results = case.function(*(each.to(device) for each in hosted))
        return [each.cpu() for each in ([results] if torch.is_tensor(results) else results)]

    round_trip()
    return round_trip


def measure(client, case, plan, device, folder):
    inputs = timing.random_inputs(case, device)
    hosted = [each.cpu() for each in inputs]
    named = {own.name: each for own, each in zip(case.inputs, hosted, strict=True)}
    tensors = {port.name: named[port.name].contiguous() for port in plan.inputs}
    outputs = plan.execute(tensors)
    assert timing.error_of_arrays(case, inputs, outputs) <= timing.tolerance(case)
    ways = {
        "http": over_http(client.url, plan, tensors),
        "client": lambda: plan.execute(tensors),
        "command": by_command(client.url, case.graph, tensors, folder),
        "eager": eager(case, hosted, device),
    }
    nbytes = sum(each.nbytes for each in (*tensors.values(), *outputs.values()))
    return {"bytes": nbytes} | {way: round(1e6 * median_seconds(work, RUNS, SECONDS)) for way, work in ways.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path(__file__).parent.parent / "results/served.json")
    file, device = parser.parse_args().output, "cuda" if torch.cuda.is_available() else "cpu"
    names = [width.name(each, turn) for each in width.FAMILIES for turn in range(3)]
    cases = [build(name) for name in names]
    versions = {"torch": torch.__version__, "triton": version("triton")}
    with tempfile.TemporaryDirectory() as folder, hipserve.local() as client, ThreadPoolExecutor(8) as pool:
        report = {"device": client.devices()[0].product, "versions": versions, "cases": []}
        plans = list(pool.map(client.build, [case.graph for case in cases]))
        for name, case, plan in zip(names, cases, plans, strict=True):
            report["cases"].append({"name": name} | measure(client, case, plan, device, Path(folder)))
            print(report["cases"][-1], flush=True)
            file.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
