"""Probes, metadata, devices and metrics."""

from fastapi import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

import hipserve
from hipserve.api.routes.common import TheService, answer, create_router, gives
from hipserve.errors import DeviceUnavailable
from hipserve.protocol import DeviceInfo, ServerInfo

router = create_router("server")


@router.get("/v2", responses=gives(ServerInfo))
async def describe_server() -> Response:
    return answer(ServerInfo("hipserve", hipserve.__version__, ("binary_tensor_data", "plans", "buffers")))


@router.get("/v2/health/live")
async def live() -> Response:
    return answer({"live": True})


@router.get("/v2/health/ready")
async def ready(service: TheService) -> Response:
    """200 while a device serves, else 503."""
    if not service.ready:
        raise DeviceUnavailable("the service is shutting down" if service.draining else "every device is restarting")
    return answer({"ready": True})


@router.get("/v2/devices", responses=gives(list[DeviceInfo]))
async def list_devices(service: TheService) -> Response:
    return answer([device.describe() for device in service.devices.values()])


@router.get("/metrics", responses={200: {"content": {"text/plain": {}}}})
async def metrics(service: TheService) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)
