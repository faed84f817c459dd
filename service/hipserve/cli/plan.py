"""`hipserve plan`."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from hipserve.cli.common import (
    EngineName,
    GraphFiles,
    Json,
    Knobs,
    about,
    load_graph,
    parse_knobs,
    print_table,
    progress,
)
from hipserve.cli.serve import settings_from_variables
from hipserve.settings import Settings

if TYPE_CHECKING:
    from hipserve.compiler.artifact import Artifact
    from hipserve.planner import Options
    from hipserve.protocol import PlanInfo
    from hipserve.target import Target


def plan(
    graph_files: GraphFiles,
    target: Annotated[str, typer.Option(help="An architecture, such as gfx942 or sm_90, or cpu.")] = "gfx942",
    engine: EngineName = None,
    knob: Knobs = None,
    cache_dir: Annotated[Path | None, typer.Option(envvar="HIPSERVE_CACHE_DIR", help="The cache to fill.")] = None,
    source: Annotated[
        str | None, typer.Option(metavar="STEP|KERNEL", help="Print the source of a step's kernels, or of one by name.")
    ] = None,
    draw: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Draw the steps with Graphviz: .svg, .png, .pdf or .dot.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Plan and compile graphs with no GPU, and fill the cache."""
    import asyncio

    import msgspec

    from hipserve import logs
    from hipserve.engines.contract import BENCHMARKING
    from hipserve.planner import Options
    from hipserve.protocol import PlanInfo
    from hipserve.target import Target

    if draw and len(graph_files) > 1:
        raise typer.BadParameter(f"it draws one graph, not {len(graph_files)}", param_hint="--draw")
    logs.configure("WARNING")
    options, named = Options(engine, parse_knobs(knob)), Target.named(target)
    if options.knobs.get(BENCHMARKING.name):
        raise typer.BadParameter(
            "plan has no GPU to time kernels on; tune through a service, as `run` and `bench` do", param_hint="--knob"
        )
    settings = dataclasses.replace(settings_from_variables(), cache_dir=cache_dir)
    built = asyncio.run(build_all(graph_files, named, options, settings))
    for path, (artifact, description) in zip(graph_files, built, strict=True):
        if source is not None:
            print_sources(artifact, named, source)
        elif as_json:
            print(description.decode())
        else:
            print_plan(path, msgspec.json.decode(description, type=PlanInfo))
        if draw:
            from hipserve.cli import drawing

            drawing.draw(load_graph(path), msgspec.json.decode(description, type=PlanInfo), draw)


async def build_all(
    paths: Sequence[Path], target: "Target", options: "Options", settings: Settings
) -> list[tuple["Artifact", bytes]]:
    import msgspec

    from hipserve.compiler.builder import Builder

    builder, built = Builder(settings), []
    try:
        for path in progress(paths, "compiling"):
            with about(path):
                artifact, level = await builder.build(await builder.read(path.read_bytes(), options), target)
            built.append((artifact, msgspec.json.encode(artifact.describe(None, level))))
    finally:
        await builder.close()
    return built


def print_plan(path: Path, info: "PlanInfo") -> None:
    rows = [
        {
            "step": number,
            "engine": step.engine,
            "nodes": " ".join(map(str, step.nodes)),
            "ops": " + ".join(step.ops),
            "kernels": "\n".join(f"{kernel.name} {[*kernel.grid]} x {kernel.block[0]}" for kernel in step.kernels),
            "bytes_moved": f"{step.bytes_moved:,}",
        }
        for number, step in enumerate(info.steps)
    ]
    print_table(
        rows, f"{path}: plan {info.id} for {info.target}, cache {info.cache}, workspace {info.workspace_bytes:,} bytes"
    )


def print_sources(artifact: "Artifact", target: "Target", wanted: str) -> None:
    from hipserve.graph import Graph
    from hipserve.planner import draft

    drafted = draft(Graph.deserialize(artifact.record.graph), target, artifact.record.options)
    calls = [(str(number), call) for number, step in enumerate(drafted.plan.steps) for call in step.calls]
    if not (digests := dict.fromkeys(call.kernel for number, call in calls if wanted in (number, call.name))):
        known = ", ".join(dict.fromkeys(f"{number} ({call.name})" for number, call in calls))
        raise typer.BadParameter(f"the plan has no step or kernel {wanted!r}; it has {known}", param_hint="--source")
    print("\n\n".join(drafted.sources[digest].text for digest in digests))
