"""POST /v2/models/{id}/infer. It is the hot path, so the gateway calls it without FastAPI's routing."""

import json
import re
from collections.abc import AsyncIterator
from itertools import islice

import msgspec

from hipserve.api.call import Call
from hipserve.api.exchange import BINARY, JSON, Exchange
from hipserve.api.execution import Execution
from hipserve.api.json_tensors import decode_request, encode_reply
from hipserve.api.models import Binding
from hipserve.api.reader import Reader, too_long
from hipserve.api.repeat import Repeat
from hipserve.api.service import Service
from hipserve.compiler.builder import QUICK_JSON_BYTES
from hipserve.errors import HipserveError, InvalidRequest, OutOfMemory, Overloaded, TooLarge
from hipserve.graph.spelling import quote
from hipserve.protocol import JSON_LENGTH, InferRequest
from hipserve.settings import named
from hipserve.worker.connection import Piece

JSON_LENGTH_HEADER = JSON_LENGTH.encode()
REGION = re.compile(rb'"shared_memory_region"\s*:\s*"([0-9a-f-]{33})"')
decode_plain = msgspec.json.Decoder(InferRequest).decode


async def infer(service: Service, exchange: Exchange, id: str) -> None:
    body = exchange.body()
    request, inline = await read_request(service, exchange, id, body)
    parameters = request.parameters
    model = await service.model(exchange.owner, id, parameters.device, first_buffer(request))
    call = Call.of(model, request, exchange.owner, service.buffers)
    if exchange.length is not None and exchange.length - body.position != call.binary_input_bytes:
        raise InvalidRequest(
            f"{exchange.length - body.position} bytes follow the JSON, but its inputs have {call.binary_input_bytes}; "
            "Inference-Header-Content-Length gives the size of the JSON"
        )
    if call.json_outputs and sum(output.nbytes for output in call.json_outputs) > service.settings.max_json_bytes:
        raise TooLarge(f"the outputs are past {named('max_json_bytes')}; ask for them with binary_data_output")
    if parameters.sequence is not None and not isinstance(model, Binding):
        raise InvalidRequest("only a binding remembers a `sequence`; make one at /v2/plans/{id}/bindings")

    async with Execution(service, exchange, model, call) as execution:
        await execution.receive(body, inline)
        await execution.wait_turn(parameters.timeout)
        if parameters.sequence is not None:
            assert isinstance(model, Binding)
            answer = await run_once(execution, model, request, parameters.sequence)
            execution.release()
            return await exchange.reply(200, *answer)
        await execution.run(parameters.timed)
        execution.release()
        if execution.staged:
            if exchange.raw and not (inline or call.json_outputs or parameters.timeout or request.id is not None):
                head, headers = finish_head(call.reply_json, request, call)
                exchange.connection.remember(
                    exchange.raw, Repeat(service, exchange, model, call, parameters.timed, head, headers)
                )
            return await exchange.reply(200, *await whole_reply(execution, request))
        head, pieces, headers = await streamed_reply(execution, request)
        await exchange.stream(len(head) + call.binary_output_bytes, pieces, headers)


async def read_request(service: Service, exchange: Exchange, id: str, body: Reader) -> tuple[InferRequest, list[bytes]]:
    limit = service.settings.max_json_bytes
    if (length := exchange.headers.get(JSON_LENGTH_HEADER)) is None:
        text = await exchange.collect(body, "the JSON", "max_json_bytes", exchange.length)
    elif not length.isdigit() or len(length) > 18 or (exchange.length is not None and int(length) > exchange.length):
        raise InvalidRequest(
            f"Inference-Header-Content-Length is {quote(length.decode('latin-1'))}; "
            "it must be the size of the JSON at the start of the body"
        )
    elif int(length) > limit:
        raise too_long("the JSON", limit, "max_json_bytes")
    else:
        if int(length) > QUICK_JSON_BYTES:
            exchange.hold(int(length))
        text = await body.read(int(length))
    is_loaded = "-" in id or all(service.plans.cached(id, device) for device in service.devices.values())
    if len(text) > QUICK_JSON_BYTES or not is_loaded:
        claim_early(service, exchange, id, text)
    if (
        len(text) <= min(QUICK_JSON_BYTES, service.settings.max_metadata_bytes)
        and b'"data"' not in text
        and b"\\" not in text
    ):
        try:
            return decode_plain(text), []
        except (msgspec.DecodeError, RecursionError, UnicodeError):
            pass  # the slower decoder takes more, and says better what it does not take
    return await service.builder.convert(len(text), decode_request, text, service.settings.max_metadata_bytes)


def claim_early(service: Service, exchange: Exchange, id: str, text: bytes) -> None:
    """While the request waits for its JSON to be decoded or its plan to be loaded, none overtakes it on a buffer."""
    regions = islice(REGION.finditer(text), service.settings.max_binding_tensors)
    touches: set[object] = {*service.buffers.among(exchange.owner, (region[1].decode() for region in regions))}
    if binding := service.bindings[exchange.owner].get(id):
        touches |= {id, *(buffer for buffer, _ in binding.bound.values())}
    if touches:
        exchange.early_claim = service.buffers.orders[exchange.owner].claim(touches, touches)


def first_buffer(request: InferRequest) -> str | None:
    for tensor in (*request.inputs, *request.outputs):
        if tensor.parameters.shared_memory_region is not None:  # type: ignore[attr-defined]
            return tensor.parameters.shared_memory_region  # type: ignore[attr-defined]
    return None


async def run_once(execution: Execution, binding: Binding, request: InferRequest, sequence: int) -> tuple[bytes, bytes]:
    """A request that is sent again gets the answer that it had."""
    if sequence < binding.sequence:
        raise InvalidRequest(f"sequence {sequence} is older than {binding.sequence}, the last that this binding ran")
    if sequence > binding.sequence:
        try:
            await execution.run(request.parameters.timed)
        except (Overloaded, OutOfMemory):
            raise  # nothing was written, so it may run yet
        except HipserveError as error:
            binding.sequence, binding.answer = sequence, type(error)(str(error))
            raise
        binding.sequence = sequence
        binding.answer = InvalidRequest(f"sequence {sequence} has run, but its reply could not be made")
        binding.answer = await whole_reply(execution, request)
    if isinstance(binding.answer, HipserveError):
        raise type(binding.answer)(str(binding.answer))
    return binding.answer


async def whole_reply(execution: Execution, request: InferRequest) -> tuple[bytes, bytes]:
    call = execution.call
    if execution.staged and not call.json_outputs:
        head, headers = finish_head(call.reply_json, request, call)
        return call.join_reply(head, execution.fetched), headers
    _, pieces, headers = await streamed_reply(execution, request)
    return b"".join([piece async for piece in pieces]), headers


async def streamed_reply(execution: Execution, request: InferRequest) -> tuple[bytes, AsyncIterator[Piece], bytes]:
    call, outputs = execution.call, execution.outputs()
    text, data = call.reply_json, {}
    for nbytes, offset, _, entry in call.json_outputs:
        await outputs.skip(offset - outputs.position)
        data[str(entry["name"])] = await outputs.read(nbytes)
    if data:
        convert = execution.service.builder.convert
        text = await convert(5 * outputs.position, encode_reply, execution.model.id, call.entries, data)
    head, headers = finish_head(text, request, call)
    return head, execution.reply_pieces(head, outputs), headers


def finish_head(text: bytes, request: InferRequest, call: Call) -> tuple[bytes, bytes]:
    if request.id is not None:
        text = b'{"id":%s,%s' % (json.dumps(request.id).encode(), text[1:])
    if not call.binary_output_bytes:
        return text, JSON
    text += b" " * (-len(text) % 64)  # so that a client can use the first output where it lies
    return text, b"%s%s: %d\r\n" % (BINARY, JSON_LENGTH_HEADER, len(text))
