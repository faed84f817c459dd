"""The reply to an inference that has run: its JSON, then its binary outputs."""

import json
from collections.abc import AsyncIterator

from hipserve.api.call import Call
from hipserve.api.exchange import BINARY, JSON
from hipserve.api.execution import Execution
from hipserve.api.json_tensors import encode_reply
from hipserve.protocol import JSON_LENGTH_HEADER, InferRequest
from hipserve.worker.connection import Piece

TEXT_PER_BYTE = 5  # of a float32 as JSON


async def whole_reply(execution: Execution, request: InferRequest) -> tuple[bytes, bytes]:
    """Its body and headers."""
    call = execution.call
    if execution.staged and not call.json_outputs:
        head, headers = finish_head(call.reply_json, request, call)
        return call.join_reply(head, execution.fetched), headers
    _, pieces, headers = await streamed_reply(execution, request)
    return b"".join([piece async for piece in pieces]), headers


async def streamed_reply(execution: Execution, request: InferRequest) -> tuple[int, AsyncIterator[Piece], bytes]:
    """Its size, pieces and headers."""
    call, outputs = execution.call, execution.outputs()
    text, data = call.reply_json, {}
    for nbytes, offset, _, entry in call.json_outputs:
        await outputs.skip(offset - outputs.position)
        data[str(entry["name"])] = await outputs.read(nbytes)
    if data:
        text_bytes = TEXT_PER_BYTE * sum(map(len, data.values()))
        text = await execution.service.convert(text_bytes, encode_reply, execution.model.id, call.entries, data)
    head, headers = finish_head(text, request, call)
    return len(head) + call.binary_output_bytes, execution.reply_pieces(head, outputs), headers


def finish_head(text: bytes, request: InferRequest, call: Call) -> tuple[bytes, bytes]:
    """The JSON as it is sent, and the headers."""
    if request.id is not None:
        text = b'{"id":%s,%s' % (json.dumps(request.id).encode(), text[1:])
    if not call.binary_output_bytes:
        return text, JSON
    text += b" " * (-len(text) % 64)  # so that a client can use the first output where it lies
    return text, b"%s%s: %d\r\n" % (BINARY, JSON_LENGTH_HEADER, len(text))
