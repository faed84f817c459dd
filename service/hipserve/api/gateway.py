"""The ASGI application. What holds for every route is here: access, limits, errors, logs and metrics."""

import logging
from collections import Counter
from time import perf_counter

import msgspec
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from hipserve.api.exchange import JSON, Exchange
from hipserve.api.inference import infer
from hipserve.api.reader import too_long
from hipserve.api.repeat import INFER_ROUTE
from hipserve.api.routes import allowed_methods, create_app
from hipserve.api.service import Service
from hipserve.errors import HipserveError, Internal, InvalidRequest, NotFound, Overloaded
from hipserve.graph.spelling import quote
from hipserve.logs import log, logger
from hipserve.protocol import Failure

OPEN_PATHS = frozenset(("/v2/health/live", "/v2/health/ready", "/metrics"))
METHODS = frozenset(("GET", "POST", "PUT", "DELETE"))
ERROR_HEADERS = {401: b"www-authenticate: Bearer\r\n", 503: b"retry-after: 1\r\n"}


class Gateway:
    def __init__(self, service: Service) -> None:
        self.service, self.routed = service, create_app()
        self._held: Counter[str] = Counter()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        service, path, method = self.service, scope["path"], scope["method"]
        exchange = Exchange(scope, receive, send, service.settings, self._held)
        is_inference = method == "POST" and path.endswith("/infer") and path.startswith("/v2/models/")
        counted = path not in OPEN_PATHS
        service.in_flight += counted
        failure = None
        try:
            if exchange.failure:
                raise exchange.failure
            service.access.check_origin(exchange.headers)
            if counted:
                self.admit(exchange)
            if is_inference:
                await infer(service, exchange, path[len("/v2/models/") : -len("/infer")])
            else:
                scope["state"].update(service=service, exchange=exchange)
                await self.routed(scope, receive, exchange.send)
        except Exception as error:
            failure = await self.refuse(exchange, error)
        finally:
            service.in_flight -= counted
            exchange.close()

        seconds = perf_counter() - exchange.began
        route = INFER_ROUTE if is_inference else getattr(scope.get("route"), "path", "other")
        method = method if method in METHODS else "other"
        service.metrics.requests[method, route, exchange.status] += 1
        service.metrics.request_seconds.observe(seconds, route)
        if failure:
            service.metrics.errors[route, failure.code] += 1
        routine = not counted or (is_inference and not failure)
        if logger.isEnabledFor(level := logging.DEBUG if routine else logging.INFO):
            outcome = {"code": failure.code, "error": failure.error} if failure else {}
            fields = {"method": method, "route": route, "status": exchange.status, "seconds": round(seconds, 6)}
            log("request", level, None, request_id=exchange.id.decode(), owner=exchange.owner, **fields, **outcome)

    def admit(self, exchange: Exchange) -> None:
        service, headers = self.service, exchange.headers
        exchange.owner = service.access.owner(headers)
        if service.draining:
            raise Overloaded("the service is shutting down; nothing was written, so try again or try another replica")
        if (exchange.length or 0) > service.settings.max_request_bytes:
            raise too_long("the body", service.settings.max_request_bytes, "max_request_bytes")
        if (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity":
            raise HTTPException(415, f"the body is encoded as {quote(encoding.decode('latin-1'))}; send it as it is")

    async def refuse(self, exchange: Exchange, error: Exception) -> Failure:
        id, headers = exchange.id.decode(), JSON
        where = f"{exchange.scope['method']} {quote(exchange.scope['path'])}"
        match error:
            case HipserveError():
                status, code, message = error.status, error.code, str(error)
            case HTTPException(status_code=404):
                status, code, message = 404, NotFound.code, f"there is no route {where}; /openapi.json lists the routes"
            case HTTPException(status_code=405):
                allowed = ", ".join(allowed_methods(self.routed, exchange.scope["path"]))
                status, code, message = 405, InvalidRequest.code, f"there is no route {where}; it takes {allowed}"
                headers += f"allow: {allowed}\r\n".encode()
            case HTTPException():
                status, code, message = error.status_code, InvalidRequest.code, error.detail
            case RequestValidationError():
                wrong = error.errors()[0]
                message = f"the parameter {wrong['loc'][-1]} is {quote(wrong['input'])}: {wrong['msg']}"
                status, code = 400, InvalidRequest.code
            case _:
                log("request failed", logging.ERROR, error, request_id=id)
                status, code, message = 500, Internal.code, f"the service raised {type(error).__name__}"
        message += f" (request id {id})" if status == 500 else ""
        failure = Failure(message.encode(errors="backslashreplace").decode(), code)  # JSON can spell a lone surrogate
        if not exchange.status:  # else the reply has begun, and uvicorn cuts it short
            await exchange.reply(status, msgspec.json.encode(failure), headers + ERROR_HEADERS.get(status, b""))
        return failure
