"""POST /v2/execute: a graph and its inputs in, its outputs out."""

from collections import deque
from typing import Any

from fastapi import Response

from hipserve.api.buffers import Reservation
from hipserve.api.call import Call
from hipserve.api.exchange import Exchange
from hipserve.api.execution import Execution
from hipserve.api.json_body import convert_json, decode_body
from hipserve.api.models import Model
from hipserve.api.multipart import Multipart
from hipserve.api.reader import Reader, too_long
from hipserve.api.routes.common import (
    RAW,
    Answered,
    TheDevice,
    TheExchange,
    TheOptions,
    TheService,
    build,
    create_router,
)
from hipserve.api.service import Service
from hipserve.errors import InvalidRequest
from hipserve.graph.spelling import quote
from hipserve.protocol import InferParameters, InferRequest, InferTensor, RequestedOutput, TensorParameters
from hipserve.safetensors_header import DATATYPES, LENGTH_BYTES, METADATA, Entry, encode_header
from hipserve.worker.connection import Piece

router = create_router("plans")
FILE = {"type": "string", "format": "binary"}
FORM = {"type": "object", "required": ["graph"], "properties": {"graph": FILE, "inputs": FILE}}


@router.post(
    "/v2/execute",
    responses={200: {"description": "The outputs, as safetensors.", "content": RAW}},
    openapi_extra={"requestBody": {"required": True, "content": {"multipart/form-data": {"schema": FORM}}}},
)
async def execute(service: TheService, exchange: TheExchange, device: TheDevice, options: TheOptions) -> Response:
    """`inputs` is a safetensors file. After `graph` it streams to the device; before, it waits in memory."""
    form = Multipart(exchange)
    early: deque[Piece] | None = None
    if (name := await form.next_part()) == "inputs":
        early, part = deque(), form.part()
        while piece := await part.some():
            exchange.hold(len(piece))
            early.append(piece)
        name = await form.next_part()
    if name != "graph":
        raise wrong_part(name)
    graph = await exchange.collect(form.part(), "the graph", "max_graph_bytes")
    model, _ = await build(service, exchange, graph, options, device)

    if early is not None:
        inputs = Reader.of(early.popleft() for _ in range(len(early)))
    elif (name := await form.next_part()) in ("inputs", None):
        inputs = form.part() if name else Reader.of([encode_header([])])
    else:
        raise wrong_part(name)
    request = InferRequest(
        await read_header(service, exchange, inputs), outputs_of(model), InferParameters(binary_data_output=True)
    )
    call = Call.of(model, request, Reservation(service.buffers, exchange.owner))
    async with Execution(service, exchange, model, call) as execution:
        await execution.receive(inputs)
        if (name := await form.next_part()) is not None:
            raise wrong_part(name)
        await execution.wait_turn()
        await execution.run()
        head = encode_header((entry["name"], entry["datatype"], entry["shape"], n) for n, _, _, entry in call.returned)
        await exchange.stream(len(head) + call.binary_output_bytes, execution.reply_pieces(head, execution.outputs()))
    return Answered()


def wrong_part(name: str | None) -> InvalidRequest:
    found = "has no part `graph`" if name is None else f"has a part {quote(name)} that it should not"
    return InvalidRequest(f"the form {found}; it takes one `graph` and one `inputs`")


def outputs_of(model: Model) -> tuple[RequestedOutput, ...]:
    """The widest types come first, so that each tensor of the file is aligned."""
    ports = sorted(model.plan.outputs, key=lambda port: -port.data_type.bits)
    return tuple(RequestedOutput(f"uid:{port.uid}" if port.name == METADATA else port.name) for port in ports)


async def read_header(service: Service, exchange: Exchange, inputs: Reader) -> tuple[InferTensor, ...]:
    length = int.from_bytes(await inputs.read(LENGTH_BYTES), "little")
    if length >> 32:
        raise InvalidRequest(f"the part `inputs` is not a safetensors file: its header would have {length} bytes")
    if length > (most := service.settings.max_metadata_bytes):
        raise too_long("the safetensors header", most, "max_metadata_bytes")
    exchange.hold(length)
    return decode_header(await inputs.read(length))


def decode_header(text: bytes) -> tuple[InferTensor, ...]:
    what = "the safetensors header of `inputs`"
    header = decode_body(text, dict[str, Any], what)
    header.pop(METADATA, None)
    entries: dict[str, Entry] = convert_json(header, dict[str, Entry], what)
    tensors, position = [], 0
    for name, entry in sorted(entries.items(), key=lambda item: item[1].data_offsets):
        start, end = entry.data_offsets
        if start != position or end < start:
            raise InvalidRequest(f"{what} puts {quote(name)} at bytes {start} to {end}; the next starts at {position}")
        parameters, position = TensorParameters(binary_data_size=end - start), end
        tensors.append(InferTensor(name, DATATYPES.get(entry.dtype, entry.dtype), entry.shape, parameters))
    return tuple(tensors)
