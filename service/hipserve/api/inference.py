"""POST /v2/models/{id}/infer. It is the hot path, so the gateway calls it without FastAPI's routing."""

from hipserve.api.buffers import Reservation
from hipserve.api.call import Call
from hipserve.api.exchange import Exchange
from hipserve.api.execution import Execution
from hipserve.api.json_body import QUICK_JSON_BYTES
from hipserve.api.json_tensors import decode_request, encode_inputs
from hipserve.api.models import Binding, Model
from hipserve.api.reader import Reader, too_long
from hipserve.api.repeat import Repeat
from hipserve.api.reply import finish_head, streamed_reply, whole_reply
from hipserve.api.service import Service
from hipserve.errors import HipserveError, InvalidRequest, OutOfMemory, Overloaded, TooLarge
from hipserve.graph.spelling import quote
from hipserve.protocol import JSON_LENGTH_HEADER, InferRequest
from hipserve.settings import named


async def infer(service: Service, exchange: Exchange, id: str) -> None:
    owner, body = exchange.owner, exchange.body()
    text = await read_json(service, exchange, body)
    request, numbers = decode_request(text, service.settings.max_metadata_bytes)
    buffers = Reservation(service.buffers, owner, request.regions)
    try:
        model = await service.model(owner, id, request.parameters.device, buffers.first)
        call = Call.of(model, request, buffers)
        check(service, exchange, body, model, request, call)
        async with Execution(service, exchange, model, call, buffers.claim) as execution:
            await execution.receive(body, await encode_inputs(service, numbers) if numbers else ())
            await run(execution, request, may_repeat=not numbers)
    finally:
        buffers.release()


async def read_json(service: Service, exchange: Exchange, body: Reader) -> bytes:
    """All of the body, or what comes before its binary tensors."""
    if (length := exchange.headers.get(JSON_LENGTH_HEADER)) is None:
        return await exchange.collect(body, "the JSON", "max_json_bytes", exchange.length)
    if not length.isdigit() or len(length) > 18 or (exchange.length is not None and int(length) > exchange.length):
        raise InvalidRequest(
            f"Inference-Header-Content-Length is {quote(length.decode('latin-1'))}; "
            "it must be the size of the JSON at the start of the body"
        )
    if int(length) > (limit := service.settings.max_json_bytes):
        raise too_long("the JSON", limit, "max_json_bytes")
    if int(length) > QUICK_JSON_BYTES:
        exchange.hold(int(length))
    return await body.read(int(length))


def check(service: Service, exchange: Exchange, body: Reader, model: Model, request: InferRequest, call: Call) -> None:
    if exchange.length is not None and exchange.length - body.position != call.binary_input_bytes:
        raise InvalidRequest(
            f"{exchange.length - body.position} bytes follow the JSON, but its inputs have {call.binary_input_bytes}; "
            "Inference-Header-Content-Length gives the size of the JSON"
        )
    if call.json_outputs and sum(output.nbytes for output in call.json_outputs) > service.settings.max_json_bytes:
        raise TooLarge(f"the outputs are past {named('max_json_bytes')}; ask for them with binary_data_output")
    if request.parameters.sequence is not None and not isinstance(model, Binding):
        raise InvalidRequest("only a binding remembers a `sequence`; make one at /v2/plans/{id}/bindings")


async def run(execution: Execution, request: InferRequest, may_repeat: bool) -> None:
    """Waits for the request's turn, runs it and replies."""
    exchange, model, call, parameters = execution.exchange, execution.model, execution.call, request.parameters
    await execution.wait_turn(parameters.timeout)
    if parameters.sequence is not None:
        assert isinstance(model, Binding)
        answer = await run_once(execution, model, request, parameters.sequence)
        execution.release()
        return await exchange.reply(200, *answer)
    await execution.run(parameters.timed)
    execution.release()
    if not execution.staged:
        return await exchange.stream(*await streamed_reply(execution, request))
    if may_repeat and exchange.raw and not (call.json_outputs or parameters.timeout or request.id is not None):
        head, headers = finish_head(call.reply_json, request, call)
        repeat = Repeat(execution.service, exchange, model, call, parameters.timed, head, headers)
        exchange.connection.remember(exchange.raw, repeat)
    await exchange.reply(200, *await whole_reply(execution, request))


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
