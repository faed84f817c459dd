"""`hipserve run`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from hipserve.cli.common import (
    DeviceName,
    EngineName,
    GraphFile,
    Json,
    Knobs,
    Url,
    connect,
    load_graph,
    parse_knobs,
    report,
)
from hipserve.errors import InvalidRequest

if TYPE_CHECKING:
    import numpy as np


def run(
    graph_file: GraphFile,
    inputs: Annotated[Path | None, typer.Option(help="A safetensors file; by default seeded random inputs.")] = None,
    output: Annotated[Path | None, typer.Option(help="Write the outputs to this safetensors file.")] = None,
    seed: Annotated[int, typer.Option(min=0, help="Of the random inputs.")] = 0,
    url: Url = None,
    device: DeviceName = None,
    engine: EngineName = None,
    knob: Knobs = None,
    as_json: Json = False,
) -> None:
    """Run a graph once."""
    from hipserve.verify import random_inputs

    graph, knobs = load_graph(graph_file), parse_knobs(knob)
    arrays = load_tensors(inputs) if inputs else None
    with connect(url, device) as (client, device):
        plan = client.build(graph, device=device, engine=engine, knobs=knobs)
        outputs = plan.execute(random_inputs(graph, seed) if arrays is None else arrays)
    if output:
        save_tensors(output, outputs)
    rows = [
        {"output": port.name, "datatype": port.datatype, "shape": [*port.shape], **summary(outputs[port.name])}
        for port in plan.outputs
    ]
    report(rows, as_json, str(plan))


def summary(array: "np.ndarray") -> dict[str, Any]:
    import numpy as np

    with np.errstate(all="ignore"):
        least, total, most = (float(each.reduce(array, None, np.float64)) for each in (np.minimum, np.add, np.maximum))
    return {"min": least, "mean": total / array.size, "max": most}


def load_tensors(path: Path) -> dict[str, "np.ndarray"]:
    import numpy as np
    import safetensors

    from hipserve.protocol import DATA_TYPES
    from hipserve.safetensors_header import DATATYPES

    try:
        entries = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError as error:
        raise InvalidRequest(f"{path} is not a safetensors file: {error}") from None
    arrays = {}
    for name, entry in entries:
        if entry["dtype"] not in DATATYPES:
            raise InvalidRequest(f"{path}: {name!r} is {entry['dtype']}; store it as U8, one byte an element")
        arrays[name] = np.frombuffer(entry["data"], DATA_TYPES[DATATYPES[entry["dtype"]]].numpy).reshape(entry["shape"])
    return arrays


def save_tensors(path: Path, arrays: dict[str, "np.ndarray"]) -> None:
    from hipserve.client.layout import data_type_of, raw_bytes
    from hipserve.safetensors_header import encode_header

    widest_first = sorted(arrays.items(), key=lambda item: -item[1].itemsize)
    header = encode_header((name, data_type_of(a.dtype).protocol, a.shape, a.nbytes) for name, a in widest_first)
    with path.open("wb") as file:
        file.write(header)
        file.writelines(raw_bytes(array) for _, array in widest_first)
