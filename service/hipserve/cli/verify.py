"""`hipserve verify`."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hipserve.cli.common import (
    DeviceName,
    EngineName,
    Json,
    Knobs,
    Url,
    connect,
    engines_for,
    load_graph,
    parse_knobs,
    progress,
    report,
)
from hipserve.errors import HipserveError

if TYPE_CHECKING:
    from hipserve.client import Client
    from hipserve.graph import Graph


def verify(
    graph_files: Annotated[
        list[Path] | None, typer.Argument(metavar="[GRAPH...]", help="By default a built-in suite.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the random inputs.")] = 0,
    url: Url = None,
    device: DeviceName = None,
    engine: EngineName = None,
    knob: Knobs = None,
    as_json: Json = False,
) -> None:
    """Check each engine against the float64 reference.

    The default plan is checked too. With no graph, a built-in suite is run.
    """
    from hipserve.verify import suite

    graphs = {str(path): load_graph(path) for path in graph_files} if graph_files else suite()
    knobs, rows = parse_knobs(knob), []
    with connect(url, device) as (client, device):
        for name, graph in progress([*graphs.items()], "verifying"):
            rows += [{"graph": name, **row} for row in check(client, graph, seed, device, engine, knobs)]
    report(rows, as_json)
    failed = sum(row["result"] != "ok" for row in rows)
    typer.echo(f"{len(rows) - failed} passed, {failed} failed" if rows else "nothing was checked", err=True)
    raise typer.Exit(int(failed > 0 or not rows))


def check(
    client: "Client", graph: "Graph", seed: int, device: str | None, only: str | None, knobs: Mapping[str, int]
) -> Iterator[dict[str, Any]]:
    """A row for each way to run the graph. `error` is a multiple of the tolerance, so up to 1 passes."""
    from hipserve import verify

    posted = graph.serialize()
    engines = engines_for(client, posted, device, only, knobs)
    inputs = verify.random_inputs(graph, seed)
    expected = verify.reference(graph, inputs) if engines else {}
    for engine in engines:
        try:
            actual = client.build(posted, device=device, engine=engine, knobs=knobs).execute(inputs)
        except HipserveError as failure:
            result, error, detail = failure.code, None, str(failure)
        else:
            mismatches = verify.compare(graph, expected, actual)
            result, detail = "wrong" if mismatches else "ok", "\n".join(map(str, mismatches))
            error = float(verify.error(graph, expected, actual))
        yield {"engine": engine or "default", "result": result, "error": error, "detail": detail}
