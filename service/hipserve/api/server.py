"""Starts the service, serves until a signal, and drains."""

import asyncio
import errno
import gc
import os
import resource
import signal
import socket
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

import uvicorn
import uvloop

from hipserve import logs
from hipserve.api.gateway import Gateway
from hipserve.api.http import GuardedProtocol
from hipserve.api.service import Service
from hipserve.settings import Settings, StartError, named

KEEP_ALIVE_SECONDS = 75  # longer than any common client's, so that the client is the one that closes


class Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would stop listening at once, and end by raising the signal again


def serve(settings: Settings, lifeline: int | None = None) -> None:
    """Prints its URL on standard output once it is ready. The end of the pipe `lifeline` acts as SIGTERM."""
    if settings.log_level.lower() not in ("debug", "info", "warning", "error"):
        raise StartError(f"{named('log_level')} is {settings.log_level!r}; it takes debug, info, warning or error")
    logs.configure(settings.log_level.upper())
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(_serve(settings, lifeline))


async def _serve(settings: Settings, lifeline: int | None) -> None:
    service, stop, loop = Service(settings), asyncio.Event(), asyncio.get_running_loop()
    server = Server(configure(service))

    def stop_at_end_of(pipe: int) -> None:
        os.read(pipe, 1)
        loop.call_soon_threadsafe(stop.set)

    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, lambda: os._exit(1) if stop.is_set() else stop.set())
    if lifeline is not None:
        threading.Thread(target=stop_at_end_of, args=(lifeline,), daemon=True).start()
    with bind(settings) as listener, bind_unix(settings.unix_socket) as others:
        try:
            await service.start()
            gc.freeze()  # a collection would otherwise walk every module, and hold up all requests
            for each in (listener, *others):
                each.listen(server.config.backlog)
            serving = asyncio.create_task(server.serve([listener, *others]))
            host, port = listener.getsockname()[:2]
            url = f"http{'s' * server.config.is_ssl}://{f'[{host}]' if ':' in host else host}:{port}"
            logs.log("serving", url=url, devices=list(service.devices))
            print(url, flush=True)
            await stop.wait()
            await drain(service)
            server.should_exit = True
            await serving
        finally:
            await service.close()


async def drain(service: Service) -> None:
    """Readiness fails and new work is refused while the requests in flight finish."""
    logs.log("draining", in_flight=service.in_flight)
    service.draining, deadline = True, monotonic() + service.settings.shutdown_timeout
    while service.in_flight and monotonic() < deadline:
        await asyncio.sleep(0.02)


def configure(service: Service) -> uvicorn.Config:
    settings = GuardedProtocol.settings = service.settings
    config = uvicorn.Config(
        Gateway(service),
        http=GuardedProtocol,
        ws="none",
        lifespan="off",
        interface="asgi3",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        date_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=2,
        ssl_certfile=settings.ssl_certfile,
        ssl_keyfile=settings.ssl_keyfile,
    )
    if settings.ssl_certfile and settings.unix_socket:
        raise StartError(f"{named('unix_socket')} serves plain HTTP, so it cannot go with {named('ssl_certfile')}")
    if settings.ssl_keyfile and not settings.ssl_certfile:
        raise StartError(f"{named('ssl_keyfile')} needs {named('ssl_certfile')}")
    try:
        config.load()
    except OSError as error:
        raise StartError(f"cannot load {named('ssl_certfile')} with {named('ssl_keyfile')}: {error}") from None
    return config


def bind(settings: Settings) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in settings.host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((settings.host, settings.port))
    except OSError as error:
        listener.close()
        where = f"{settings.host}:{settings.port}"
        raise StartError(f"cannot listen on {where}: {error.strerror}; see {named('host')}, {named('port')}") from None
    return listener


@contextmanager
def bind_unix(path: Path | None) -> Iterator[list[socket.socket]]:
    if path is None:
        yield []
        return
    with socket.socket(socket.AF_UNIX) as listener, socket.socket(socket.AF_UNIX) as probe:
        try:
            if path.is_socket() and probe.connect_ex(str(path)) == errno.ECONNREFUSED:
                path.unlink()  # of a service that was killed
            listener.bind(str(path))
            path.chmod(0o600)
        except OSError as error:
            raise StartError(f"cannot listen on {path}: {error}; see {named('unix_socket')}") from None
        try:
            yield [listener]
        finally:
            path.unlink(missing_ok=True)
