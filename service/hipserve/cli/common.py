"""The options and helpers that commands share."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hipserve.errors import HipserveError

if TYPE_CHECKING:
    from hipserve.client import Client
    from hipserve.graph import Graph

GraphFile = Annotated[Path, typer.Argument(metavar="GRAPH", help="A FlatBuffer, an HDGP container or JSON.")]
GraphFiles = Annotated[list[Path], typer.Argument(metavar="GRAPH...", help="FlatBuffers, HDGP containers or JSON.")]
Url = Annotated[str | None, typer.Option(help="The service to use. Without it, a private one is started.")]
DeviceName = Annotated[str | None, typer.Option(help="hip:N, cuda:N, cpu or interpreter; by default the best.")]
EngineName = Annotated[str | None, typer.Option(help="The name or id of the engine that runs everything.")]
Knobs = Annotated[list[str] | None, typer.Option(metavar="NAME=N", help="A knob. May be repeated.")]
Json = Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")]


def parse_knobs(knobs: Sequence[str] | None) -> dict[str, int]:
    parsed = {}
    for knob in knobs or ():
        if not (match := re.fullmatch("(.+)=(-?[0-9]+)", knob)):
            raise typer.BadParameter(f"{knob!r} is not NAME=N, such as global.benchmarking=1", param_hint="--knob")
        parsed[match[1]] = int(match[2])
    return parsed


@contextmanager
def about(path: Path) -> Iterator[None]:
    """Name the file in an error."""
    try:
        yield
    except HipserveError as error:
        raise type(error)(f"{path}: {error}") from None


def load_graph(path: Path) -> "Graph":
    from hipserve.graph import Graph

    with about(path):
        return Graph.deserialize(path.read_bytes())


@contextmanager
def connect(url: str | None, device: str | None) -> Iterator[tuple["Client", str | None]]:
    """A client, and the device to ask it for."""
    import httpx

    from hipserve.client import Client, local

    try:
        with Client(url, retry_seconds=3) if url else local(device) as client:
            yield client, None if device == "auto" else device
    except httpx.TransportError as error:
        raise OSError(str(error)) from None
    except httpx.InvalidURL as error:
        raise typer.BadParameter(str(error), param_hint="--url") from None


def engines_for(
    client: "Client", graph: bytes, device: str | None, only: str | None, knobs: Mapping[str, int]
) -> list[str | None]:
    """The default plan, as None, and each engine that takes the whole graph; or just `only`, if that does."""
    answers = client.query(graph, device=device, engine=only, knobs=knobs)
    return [*[None] * (only is None), *(answer.name for answer in answers if answer.applicable)]


def progress(items: Sequence[Any], description: str) -> Iterable[Any]:
    from rich.console import Console
    from rich.progress import track

    console = Console(stderr=True)
    return track(items, description, console=console, transient=True, disable=not console.is_terminal)


def print_table(rows: Sequence[dict[str, Any]], title: str | None = None) -> None:
    from rich import box
    from rich.console import Console
    from rich.table import Column, Table

    def cell(value: Any) -> str:
        if isinstance(value, float):
            return f"{value:.3g}" if abs(value) < 100 else f"{value:.0f}"
        # A name may hold anything, such as a terminal's escapes.
        return (
            "" if value is None else "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in str(value))
        )

    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 160
    if title:
        print(cell(title))
    if rows:
        columns = [Column(name.replace("_", " "), overflow="fold") for name in rows[0]]
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
        for row in rows:
            table.add_row(*map(cell, row.values()))
        console.print(table)


def report(rows: Sequence[dict[str, Any]], as_json: bool, title: str | None = None) -> None:
    if not as_json:
        return print_table(rows, title)
    for row in rows:
        print(json.dumps(row))
