"""The model routes of the Open Inference Protocol. A model is a plan or a binding."""

from fastapi import Response

from hipserve.api import inference
from hipserve.api.routes.common import (
    Answered,
    DeviceName,
    TheExchange,
    TheService,
    answer,
    create_router,
    gives,
    takes,
)
from hipserve.protocol import InferReply, InferRequest, ModelInfo

router = create_router("models")


@router.get("/v2/models/{id}", responses=gives(ModelInfo))
async def describe_model(service: TheService, exchange: TheExchange, id: str, device: DeviceName = None) -> Response:
    model = await service.model(exchange.owner, id, device)
    return answer(ModelInfo(id, "hipserve", *model.describe_unbound()))


@router.get("/v2/models/{id}/ready")
async def model_ready(service: TheService, exchange: TheExchange, id: str, device: DeviceName = None) -> Response:
    model = await service.model(exchange.owner, id, device)
    return answer({"name": id, "ready": model.device.connection.alive})


@router.post("/v2/models/{id}/infer", responses=gives(InferReply), openapi_extra=takes(InferRequest))
async def infer(service: TheService, exchange: TheExchange, id: str) -> Response:
    """Binary tensors follow the JSON, whose size is then in the header Inference-Header-Content-Length."""
    await inference.infer(service, exchange, id)
    return Answered()
