"""uvicorn's HTTP/1.1, with the limits that it lacks: on headers, on connections, and on clients that stall."""

import asyncio
from typing import Any, ClassVar

import msgspec
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from hipserve.api.exchange import REPLY_AT_ONCE
from hipserve.api.reader import too_long
from hipserve.errors import HipserveError, InvalidRequest, Overloaded
from hipserve.logs import log
from hipserve.protocol import Failure
from hipserve.settings import Settings, named


class GuardedProtocol(HttpToolsProtocol):
    settings: ClassVar[Settings]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._header_bytes = 0  # received since the last piece of a body, so a trailer counts too
        self._in_head, self._in_body = True, False
        self._unsent = 0
        self._progress = self.loop.time()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch = self.loop.call_later(self.settings.client_timeout / 4, self._check_progress)
        if len(self.connections) > (most := self.settings.max_connections):
            self._refuse(Overloaded(f"{most} connections are open, the limit of {named('max_connections')}"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:
        self._header_bytes += len(data)
        super().data_received(data)
        if self._header_bytes > (most := self.settings.max_header_bytes):
            self._refuse(too_long("the head of the request", most, "max_header_bytes"))

    def on_message_begin(self) -> None:
        self._in_head, self._progress = True, self.loop.time()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        most = self.settings.max_header_bytes  # some of what was counted may be the body
        if self._header_bytes > most and len(self.url) + sum(len(b"".join(pair)) + 4 for pair in self.headers) > most:
            self._refuse(too_long("the head of the request", most, "max_header_bytes"))
            raise ValueError("stops the parser")
        self._header_bytes, self._in_head, self._in_body = 0, False, True
        super().on_headers_complete()
        self.scope["extensions"] = {REPLY_AT_ONCE: {"reply": self._reply_at_once}}

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self.cycle.response_complete:  # the rest of a refused body is read, but not for ever
            self._progress = self.loop.time()
        if len(body) > HIGH_WATER_LIMIT and not self.cycle.body:
            self.cycle.body = b""  # type: ignore[assignment]  # a bytearray would copy the piece in, and out again
        super().on_body(body)

    def on_message_complete(self) -> None:
        self._header_bytes, self._in_body = 0, False
        super().on_message_complete()

    def resume_writing(self) -> None:
        self._progress = self.loop.time()
        super().resume_writing()

    def send_400_response(self, msg: str) -> None:
        self._refuse(InvalidRequest("the request is not well-formed HTTP/1.1"))

    def _reply_at_once(self, scope: object, status: int, headers: bytes, body: bytes) -> bool:
        """In one write where ASGI takes two, each of which wakes the client. Declines all but the plainest case."""
        cycle = self.cycle
        if cycle.scope is not scope or cycle.disconnected or not cycle.keep_alive:
            return False
        if self.flow.write_paused or cycle.scope["method"] == "HEAD":
            return False
        cycle.response_started = cycle.response_complete = True
        self.transport.write(b"".join((STATUS_LINE[status], headers, b"\r\n", body)))
        self.on_response_complete()
        return True

    def _refuse(self, error: HipserveError) -> None:
        if self.transport.is_closing():
            return
        body = msgspec.json.encode(Failure(str(error), error.code))
        head = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n" % len(body)
        retry = b"retry-after: 1\r\n" * (error.status == 503)
        self.transport.write(b"".join([STATUS_LINE[error.status], head, retry, b"\r\n", body]))
        self.transport.close()

    def _check_progress(self) -> None:
        now, unsent = self.loop.time(), self.transport.get_write_buffer_size()
        answering = self.cycle is not None and not self.cycle.response_complete
        # Until the application asks for a body, or while it is behind, the wait is not the client's fault.
        held_up = self.flow.read_paused or (answering and (self._in_head or self.cycle.waiting_for_100_continue))
        forgotten = not answering and self.timeout_keep_alive_task is None  # any byte cancels uvicorn's timer
        awaited = (self._in_head or self._in_body or forgotten) and not held_up
        if unsent != self._unsent or not (awaited or unsent):
            self._progress = now
        self._unsent = unsent
        if now - self._progress > self.settings.client_timeout:
            log("stalled client dropped", seconds=self.settings.client_timeout, sending=bool(unsent))
            self.transport.abort()
        else:
            self._watch = self.loop.call_later(self.settings.client_timeout / 4, self._check_progress)
