"""Times each node family from host memory to host memory: over plain HTTP, by the client and by `hipserve run`.

It adds these microseconds to a tiny, an odd and a large case of each family in width.json.
"""

import argparse
import http.client
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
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
    parser.add_argument("file", nargs="?", type=Path, default=Path(__file__).parent.parent / "results/width.json")
    file, device = parser.parse_args().file, "cuda" if torch.cuda.is_available() else "cpu"
    report = json.loads(file.read_text())
    names = {width.name(each, turn) for each in width.FAMILIES for turn in range(3)}
    chosen = [(result, build(result["name"])) for result in report["cases"] if result["name"] in names]
    with tempfile.TemporaryDirectory() as folder, hipserve.local() as client, ThreadPoolExecutor(8) as pool:
        plans = list(pool.map(client.build, [case.graph for _, case in chosen]))
        for (result, case), plan in zip(chosen, plans, strict=True):
            result["served"] = measure(client, case, plan, device, Path(folder))
            print(result["name"], result["served"], flush=True)
            file.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
