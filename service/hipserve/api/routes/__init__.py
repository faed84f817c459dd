"""The routes, as FastAPI dispatches them and OpenAPI describes them."""

from typing import Any, NoReturn

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.routing import compile_path

import hipserve
from hipserve.api.routes import buffers, execute, models, plans, server
from hipserve.api.routes.common import SCHEMAS, Answered

ROUTERS = (execute.router, plans.router, models.router, buffers.router, server.router)


class App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        description = super().openapi()
        security = {"token": {"type": "http", "scheme": "bearer"}}
        description["components"] = {"schemas": SCHEMAS, "securitySchemes": security}
        return description | {"security": [{}, {"token": []}]}


def create_app() -> FastAPI:
    """Every failure passes up to the gateway, which alone words them."""

    async def pass_up(request: Request, error: Exception) -> NoReturn:
        raise error

    async def send_nothing(request: Request, error: Exception) -> Answered:
        return Answered()  # Starlette raises the error again afterwards

    app = App(
        title="hipserve",
        version=hipserve.__version__,
        redoc_url=None,
        redirect_slashes=False,
        exception_handlers={HTTPException: pass_up, RequestValidationError: pass_up, Exception: send_nothing},
    )
    for router in ROUTERS:
        app.include_router(router)
    return app


def allowed_methods(app: FastAPI, path: str) -> list[str]:
    """Starlette names only those of the first route that matches."""
    templates = app.openapi()["paths"].items()
    found = [method for template, methods in templates if compile_path(template)[0].match(path) for method in methods]
    return [method.upper() for method in found] or ["GET"]
