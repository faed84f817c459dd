"""Plans, their bindings, and the engines that make them."""

from fastapi import Response

from hipserve.api.routes.common import (
    GRAPH,
    TheDevice,
    TheExchange,
    TheOptions,
    TheService,
    answer,
    build,
    create_router,
    gives,
    read_graph,
    read_json,
    takes,
)
from hipserve.api.service import BINDING_FORM
from hipserve.protocol import BindingInfo, Bound, EngineAnswer, EngineInfo, PlanInfo
from hipserve.target import Target

router = create_router("plans")


@router.post("/v2/plans", status_code=201, responses=gives(PlanInfo, 201, 200), openapi_extra=GRAPH)
async def build_plan(service: TheService, exchange: TheExchange, device: TheDevice, options: TheOptions) -> Response:
    """201 with the plan of a graph, or 200 if a cache had it."""
    model, level = await build(service, exchange, await read_graph(exchange), options, device)
    return answer(model.artifact.describe(device.name, level), 201 if level == "miss" else 200)


@router.get("/v2/plans", responses=gives(list[PlanInfo]))
async def list_plans(service: TheService) -> Response:
    """The plans in memory, once for each device that has them."""
    return answer([model.artifact.describe(model.device.name, "memory") for model in service.plans])


@router.get("/v2/plans/{id}", responses=gives(PlanInfo))
async def describe_plan(service: TheService, device: TheDevice, id: str) -> Response:
    model, level = await service.plans.find(id, device)
    return answer(model.artifact.describe(device.name, level))


@router.delete("/v2/plans/{id}", status_code=204)
async def drop_plan(service: TheService, exchange: TheExchange, id: str) -> Response:
    """Drops a plan from memory and disk, or ends a binding. The bindings of a plan outlive it."""
    if "-" in id:
        service.binding(exchange.owner, id).end()
    else:
        await service.plans.drop(id)
    return Response(status_code=204)


@router.post(
    "/v2/plans/{id}/bindings", status_code=201, responses=gives(BindingInfo, 201), openapi_extra=takes(dict[str, Bound])
)
async def bind_plan(service: TheService, exchange: TheExchange, id: str) -> Response:
    """A model of the tensors left unbound. It ends with any of its buffers."""
    tensors = await read_json(exchange, dict[str, Bound], BINDING_FORM)
    binding = await service.bind(exchange.owner, id, tensors)
    return answer(BindingInfo(binding.id, *binding.describe_unbound()), 201)


@router.get("/v2/engines", responses=gives(list[EngineInfo]))
async def list_engines(service: TheService) -> Response:
    return answer(service.engines)


@router.post("/v2/engines/query", responses=gives(list[EngineAnswer]), openapi_extra=GRAPH)
async def query_engines(service: TheService, exchange: TheExchange, device: TheDevice, options: TheOptions) -> Response:
    """Whether each engine can run the whole graph, and if not, why."""
    answers = await service.builder.query(await read_graph(exchange), options, Target.named(device.target))
    return Response(answers, media_type="application/json")
