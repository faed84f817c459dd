"""`hipserve convert`."""

from pathlib import Path
from typing import Annotated

import typer

from hipserve.cli.common import load_graph


def convert(
    source: Annotated[Path, typer.Argument(metavar="IN", help="A graph in any encoding.")],
    destination: Annotated[Path, typer.Argument(metavar="OUT", help="JSON if it ends in .json, else a FlatBuffer.")],
) -> None:
    """Convert a graph between JSON and FlatBuffer."""
    graph = load_graph(source)
    destination.write_bytes(graph.to_json().encode() if destination.suffix.lower() == ".json" else graph.serialize())
