"""`hipserve bench`."""

import statistics
from collections.abc import Mapping
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hipserve.cli.common import (
    DeviceName,
    EngineName,
    GraphFiles,
    Json,
    Knobs,
    Url,
    about,
    connect,
    engines_for,
    load_graph,
    parse_knobs,
    progress,
    report,
)

if TYPE_CHECKING:
    from hipserve.client import Client, Plan

WARM_UP = 2  # the second run is captured
MOST_SECONDS = 2  # for each plan, once it has three times
COPY_BYTES = {"cpu": 64 << 20, "interpreter": 64 << 10}
GPU_COPY_BYTES = 512 << 20  # past every cache


def bench(
    graph_files: GraphFiles,
    repeats: Annotated[int, typer.Option(min=1, help="The most runs to time for each plan.")] = 20,
    url: Url = None,
    device: DeviceName = None,
    engine: EngineName = None,
    knob: Knobs = None,
    as_json: Json = False,
) -> None:
    """Time the default plan and each engine.

    The tensors are in buffers on the device, and the clock is the device's own.
    """
    from hipserve.verify import random_inputs

    graphs, knobs, rows = {path: load_graph(path) for path in graph_files}, parse_knobs(knob), []
    with connect(url, device) as (client, device):
        peak = bandwidth(client, device)
        for path, graph in progress([*graphs.items()], "timing"):
            inputs, posted = random_inputs(graph), graph.serialize()
            for name in engines_for(client, posted, device, engine, knobs):
                with about(path):
                    plan = client.build(posted, device=device, engine=name, knobs=knobs)
                    seconds = latency(client, plan, inputs, repeats)
                rate = sum(step.bytes_moved for step in plan.steps) / seconds
                row = {"graph": str(path), "engine": name or "default", "steps": len(plan.steps)}
                rows.append(
                    row | {"microseconds": seconds * 1e6, "gb_per_second": rate / 1e9, "share_of_peak": rate / peak}
                )
    report(rows, as_json, f"peak bandwidth {peak / 1e9:.4g} GB/s")
    if not rows:
        typer.echo(f"nothing was timed: {engine} takes none of the graphs", err=True)
        raise typer.Exit(1)


def bandwidth(client: "Client", device: str | None) -> float:
    """Bytes a second that a large elementwise kernel reads and writes."""
    from hipserve.graph import Graph

    nbytes = COPY_BYTES.get(device or client.devices()[0].name, GPU_COPY_BYTES)
    graph = Graph()
    graph.neg(graph.tensor("x", (nbytes // 4,))).set_output()
    return 2 * nbytes / latency(client, client.build(graph, device=device), {}, 10)


def latency(client: "Client", plan: "Plan", inputs: Mapping[str, Any], repeats: int) -> float:
    """The median. An input that is not given holds zeros; a ragged one comes with each request."""
    ports = [port for port in (*plan.inputs, *plan.outputs) if not (port.ragged and port.name in inputs)]
    buffers = {port.name: client.empty(port, device=plan.device) for port in ports}
    for name in buffers.keys() & inputs.keys():
        buffers[name].write(inputs[name])
    binding, sent = plan.bind(buffers), {name: array for name, array in inputs.items() if name not in buffers}
    times: list[float] = []
    while len(times) < WARM_UP + repeats and (len(times) < WARM_UP + 3 or sum(times) < MOST_SECONDS):
        times.append(binding.execute(sent, timed=True).timings["device"])
    return max(statistics.median(times[WARM_UP:]), 1e-7)
