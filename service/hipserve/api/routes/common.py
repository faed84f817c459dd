"""What the routes share. Bodies are read as raw bytes, so their Content-Type does not matter."""

import re
from time import perf_counter
from typing import Annotated, Any

import msgspec
from fastapi import APIRouter, Depends, Query, Request, Response
from starlette.types import Receive, Scope, Send

from hipserve.api.exchange import Exchange
from hipserve.api.json_body import decode_body
from hipserve.api.models import Model
from hipserve.api.service import Service
from hipserve.errors import InvalidRequest
from hipserve.graph.spelling import quote
from hipserve.planner import Options
from hipserve.protocol import CacheLevel, Failure
from hipserve.worker.supervisor import Supervisor

SCHEMAS: dict[str, Any] = {}
RAW = {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
GRAPH = {"requestBody": {"required": True, "description": "A FlatBuffer, an HDGP container or JSON.", "content": RAW}}


def json_content(kind: Any) -> dict[str, Any]:
    (schema,), components = msgspec.json.schema_components([kind], ref_template="#/components/schemas/{name}")
    SCHEMAS.update(components)
    return {"application/json": {"schema": schema}}


def takes(kind: Any) -> dict[str, Any]:
    return {"requestBody": {"required": True, "content": json_content(kind)}}


def gives(kind: Any, *statuses: int) -> dict[int | str, dict[str, Any]]:
    return {status: {"content": json_content(kind)} for status in statuses or [200]}


def create_router(tag: str) -> APIRouter:
    failure = {"description": "A failure, with its code.", "content": json_content(Failure)}
    return APIRouter(tags=[tag], responses={"default": failure}, default_response_class=Response)


def answer(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


class Answered(Response):
    """For a route that has replied through its exchange."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        pass


async def _service(request: Request) -> Service:
    return request.state.service


async def _exchange(request: Request) -> Exchange:
    return request.state.exchange


TheService = Annotated[Service, Depends(_service)]
TheExchange = Annotated[Exchange, Depends(_exchange)]
DeviceName = Annotated[str | None, Query(description="By default the first.")]


async def _device(service: TheService, device: DeviceName = None) -> Supervisor:
    return service.device(device)


async def _options(
    request: Request,
    engine: Annotated[
        str | None, Query(description="A name or id. Give knobs as further parameters, knob.NAME=N.")
    ] = None,
) -> Options:
    knobs = {}
    for name, value in request.query_params.items():
        if name.startswith("knob."):
            if not re.fullmatch("-?[0-9]{1,19}", value):
                raise InvalidRequest(
                    f"the parameter {quote(name)} is {quote(value)}; a knob is an integer, a switch 0 or 1"
                )
            knobs[name.removeprefix("knob.")] = int(value)
        elif name not in ("device", "engine"):
            raise InvalidRequest(f"there is no parameter {quote(name)}; there are device, engine and knob.NAME")
    return Options(engine, knobs)


TheDevice = Annotated[Supervisor, Depends(_device)]
TheOptions = Annotated[Options, Depends(_options)]


async def read_graph(exchange: Exchange) -> bytes:
    return await exchange.collect(exchange.body(), "the graph", "max_graph_bytes", exchange.length)


async def read_json(exchange: Exchange, kind: Any, form: str) -> Any:
    """`form` tells a client what would work."""
    text = await exchange.collect(exchange.body(), "the JSON", "max_metadata_bytes", exchange.length)
    try:
        return decode_body(text, kind, "the body")
    except InvalidRequest as error:
        raise InvalidRequest(f"{error}; it takes {form}") from None


async def build(
    service: Service, exchange: Exchange, graph: bytes, options: Options, device: Supervisor
) -> tuple[Model, CacheLevel]:
    began = perf_counter()
    built = await service.plans.build(await service.builder.read(graph, options), device)
    exchange.note_time(b"compile", perf_counter() - began)
    return built
