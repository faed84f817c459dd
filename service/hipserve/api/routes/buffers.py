"""Memory that stays on a device between requests."""

from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from time import perf_counter
from typing import Annotated

from fastapi import Depends, Query, Request, Response

from hipserve.api.buffers import Buffer
from hipserve.api.routes.common import (
    RAW,
    Answered,
    TheExchange,
    TheService,
    answer,
    create_router,
    gives,
    read_json,
    takes,
)
from hipserve.api.service import Service
from hipserve.api.transfer import Download, upload
from hipserve.errors import InvalidRequest
from hipserve.graph.spelling import quote
from hipserve.protocol import BufferInfo, BufferRequest

router = create_router("buffers")
BUFFER_FORM = '{"bytes": N}, and optionally device, kind ("device" or "shared") and ttl_seconds'
Size = Annotated[int | None, Query(ge=0, lt=2**63, alias="bytes")]


async def _offset(request: Request, offset: Annotated[int, Query(ge=0, lt=2**63)] = 0) -> int:
    """A misspelled offset must not mean the start of the buffer."""
    if unknown := request.query_params.keys() - {"offset", "bytes"}:
        raise InvalidRequest(f"there is no parameter {quote(min(unknown))}; there are offset and bytes")
    return offset


Offset = Annotated[int, Depends(_offset)]


@router.post("/v2/buffers", status_code=201, responses=gives(BufferInfo, 201), openapi_extra=takes(BufferRequest))
async def create_buffer(service: TheService, exchange: TheExchange) -> Response:
    """The buffer is filled with zeros."""
    request = await read_json(exchange, BufferRequest, BUFFER_FORM)
    device = service.device(request.device)
    device.admit(exchange.owner)
    try:
        return answer((await service.buffers.create(exchange.owner, device, request)).describe(), 201)
    finally:
        device.leave(exchange.owner)


@router.get("/v2/buffers", responses=gives(list[BufferInfo]))
async def list_buffers(service: TheService, exchange: TheExchange) -> Response:
    return answer([buffer.describe() for buffer in service.buffers.of(exchange.owner)])


@router.put("/v2/buffers/{id}", status_code=204, openapi_extra={"requestBody": {"required": True, "content": RAW}})
async def write_buffer(
    service: TheService, exchange: TheExchange, id: str, offset: Offset, nbytes: Size = None
) -> Response:
    buffer = service.buffers.find(exchange.owner, id)
    if nbytes is None and b"transfer-encoding" in exchange.headers:
        raise InvalidRequest("a chunked body does not tell its size; give it as the parameter `bytes`")
    if nbytes is None:
        nbytes = exchange.length or 0
    if exchange.length not in (None, nbytes):
        raise InvalidRequest(f"the parameter `bytes` is {nbytes}, but the body has {exchange.length}")
    body = exchange.body()
    async with turn(service, buffer, offset, nbytes, writes=True):
        await upload(buffer.connection, buffer.owner, buffer.number, offset, body, nbytes)
    await body.skip(nbytes - body.position)
    await body.finish()
    return Response(status_code=204)


@router.get("/v2/buffers/{id}", responses={200: {"content": RAW}})
async def read_buffer(
    service: TheService, exchange: TheExchange, id: str, offset: Offset, nbytes: Size = None
) -> Response:
    """Reading no bytes only renews the buffer's time to live."""
    buffer = service.buffers.find(exchange.owner, id)
    if nbytes == 0 and offset <= buffer.nbytes:
        return Response(media_type="application/octet-stream")
    nbytes = max(buffer.nbytes - offset, 0) if nbytes is None else nbytes
    async with (
        turn(service, buffer, offset, nbytes, writes=False),
        aclosing(Download(buffer.connection, buffer.owner, buffer.number, offset, nbytes)) as download,
    ):
        await exchange.stream(nbytes, download.starting_with(await download.next_piece()))
    return Answered()


@router.delete("/v2/buffers/{id}", status_code=204)
async def free_buffer(service: TheService, exchange: TheExchange, id: str) -> Response:
    """Waits for the work in flight on the buffer."""
    await service.buffers.free(exchange.owner, {service.buffers.find(exchange.owner, id)})
    return Response(status_code=204)


@asynccontextmanager
async def turn(service: Service, buffer: Buffer, offset: int, nbytes: int, writes: bool) -> AsyncIterator[None]:
    if offset + nbytes > buffer.nbytes:
        raise InvalidRequest(
            f"bytes {offset} to {offset + nbytes} go past the end of the buffer, which has {buffer.nbytes}"
        )
    buffer.device.admit(buffer.owner)
    claim = service.buffers.orders[buffer.owner].claim({buffer}, {buffer} if writes else set())
    try:
        await claim.wait()
        yield
    finally:
        claim.release()
        buffer.device.leave(buffer.owner)
        buffer.used = perf_counter()
