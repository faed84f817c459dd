"""uvicorn's HTTP/1.1, with the limits that it lacks, and two short cuts for small requests."""

import asyncio
import logging
from collections import OrderedDict
from typing import Any, ClassVar

import httptools
import msgspec
from uvicorn.protocols.http.flow_control import HIGH_WATER_LIMIT
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from hipserve.api.exchange import EXTENSION, JSON
from hipserve.api.reader import too_long
from hipserve.api.repeat import Repeat
from hipserve.errors import HipserveError, InvalidRequest, Overloaded
from hipserve.logs import log, logger
from hipserve.protocol import Failure
from hipserve.settings import Settings, named

REPEATS = 8  # that a connection remembers


class GuardedProtocol(HttpToolsProtocol):
    settings: ClassVar[Settings]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._header_bytes = 0  # received since the last piece of a body, so a trailer counts too
        self._in_head = self._in_body = False
        self._unsent = 0
        self._progress = self.loop.time()
        self._repeats: OrderedDict[int, Repeat] = OrderedDict()  # by the size of the request
        self._repeating: list[bytes] = []  # the repeat that is running, and what has come since
        self._fresh = b""  # the data being parsed, if a request starts with it
        self._failure: BaseException | None = None

    @property
    def _answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watch = self.loop.call_later(self.settings.client_timeout / 4, self._check_progress)
        if len(self.connections) > (most := self.settings.max_connections):
            self._refuse(Overloaded(f"{most} connections are open, the limit of {named('max_connections')}"))

    def connection_lost(self, exc: Exception | None) -> None:
        self._watch.cancel()
        self._repeats.clear()
        super().connection_lost(exc)

    def data_received(self, data: bytes) -> None:  # type: ignore[override]  # the event loop gives only bytes
        if self._repeating:
            self._repeating.append(data)
            return self.flow.pause_reading()
        idle = not (self._in_head or self._in_body or self._answering or self.flow.write_paused)
        if idle and (repeat := self._repeats.get(len(data))) and repeat.run(data, self._end_repeat, self._fail_repeat):
            return self._repeating.append(data)
        self._fresh = data if idle else b""
        self._parse(data)

    def _parse(self, data: bytes) -> None:
        self._header_bytes += len(data)
        while data:
            try:
                self.parser.feed_data(data)
                break
            except httptools.HttpParserUpgrade as upgrade:
                data = self._decline_upgrade() + data[upgrade.args[0] :]
            except httptools.HttpParserError:
                return self._refuse(InvalidRequest("the request is not well-formed HTTP/1.1"))
        self._fresh = b""
        if self._header_bytes > (most := self.settings.max_header_bytes):
            self._refuse(too_long("the head of the request", most, "max_header_bytes"))

    def _decline_upgrade(self) -> bytes:
        """The parser skips the body of a request that offers HTTP/2, so a new one reads its head without the offer."""
        line = b"%s %s HTTP/%s\r\n" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's has
        return b"".join([line, *(b"%s: %s\r\n" % pair for pair in self.headers if pair[0] != b"upgrade"), b"\r\n"])

    def on_message_begin(self) -> None:
        self._in_head, self._progress = True, self.loop.time()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        most = self.settings.max_header_bytes  # some of what was counted may be the body
        if self._header_bytes > most and len(self.url) + sum(len(b"".join(pair)) + 4 for pair in self.headers) > most:
            self._refuse(too_long("the head of the request", most, "max_header_bytes"))
            raise ValueError("stops the parser")
        if self.parser.should_upgrade():
            if self.parser.get_method() == b"CONNECT":
                raise ValueError("a tunnel is not offered")
            return
        self._header_bytes, self._in_head, self._in_body = 0, False, True
        self.scope["extensions"] = {EXTENSION: (self, self._whole_request(), self._failure)}  # type: ignore[dict-item]
        self._fresh, self._failure = b"", None
        super().on_headers_complete()

    def _whole_request(self) -> bytes:
        """The data being parsed, if that is this request and no more."""
        data = self._fresh
        if not data.startswith(b"POST") or self.expect_100_continue:
            return b""
        body_bytes = len(data) - data.find(b"\r\n\r\n") - 4
        return data if (b"content-length", b"%d" % body_bytes) in self.headers else b""

    def on_body(self, body: bytes) -> None:
        self._header_bytes = 0
        if not self.cycle.response_complete:  # the rest of a refused body is read, but not for ever
            self._progress = self.loop.time()
        if len(body) > HIGH_WATER_LIMIT and not self.cycle.body:
            self.cycle.body = b""  # type: ignore[assignment]  # a bytearray would copy the piece in, and out again
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self._in_body:  # else it is a head that `_decline_upgrade` will bring again
            self._header_bytes, self._in_body = 0, False
            super().on_message_complete()

    def on_response_complete(self) -> None:
        self._progress = self.loop.time()
        if self.pipeline:
            super().on_response_complete()
        elif not self.transport.is_closing():  # uvicorn would also start a timer, which any stray byte cancels
            self.flow.resume_reading()

    def resume_writing(self) -> None:
        self._progress = self.loop.time()
        super().resume_writing()

    def reply_at_once(self, scope: object, status: int, headers: bytes, body: bytes) -> bool:
        """In one write where ASGI takes two, each of which wakes the client. Declines all but the plainest case."""
        cycle = self.cycle
        if cycle.scope is not scope or cycle.disconnected or not cycle.keep_alive:
            return False
        if self.flow.write_paused or cycle.scope["method"] == "HEAD":
            return False
        cycle.response_started = cycle.response_complete = True
        self._write(status, headers, body)
        self.on_response_complete()
        return True

    def remember(self, request: bytes, repeat: Repeat) -> None:
        if not logger.isEnabledFor(logging.DEBUG):  # a repeat is not logged
            self._repeats[len(request)] = repeat
            if len(self._repeats) > REPEATS:
                self._repeats.popitem(last=False)

    def _end_repeat(self, headers: bytes, body: bytes) -> None:
        self._write(200, headers, body)
        self._catch_up(self._repeating[1:])

    def _fail_repeat(self, error: BaseException) -> None:
        self._failure = error
        self._catch_up(self._repeating)

    def _catch_up(self, unparsed: list[bytes]) -> None:
        self._repeating, self._progress = [], self.loop.time()
        if unparsed and not self.transport.is_closing():
            self.flow.resume_reading()
            self._parse(b"".join(unparsed))

    def _write(self, status: int, headers: bytes, body: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(b"".join((STATUS_LINE[status], headers, b"\r\n", body)))

    def _refuse(self, error: HipserveError) -> None:
        body = msgspec.json.encode(Failure(str(error), error.code))
        retry = b"retry-after: 1\r\n" * (error.status == 503)
        self._write(error.status, b"%s%scontent-length: %d\r\nconnection: close\r\n" % (JSON, retry, len(body)), body)
        self.transport.close()

    def _check_progress(self) -> None:
        now, unsent = self.loop.time(), self.transport.get_write_buffer_size()
        # While the application is behind, or has not asked for a body yet, the wait is not the client's fault.
        sends = self._in_body and not (self.flow.read_paused or self.cycle.waiting_for_100_continue)
        if unsent != self._unsent or ((self._repeating or (self._answering and not sends)) and not unsent):
            self._progress = now
        self._unsent = unsent
        idle = self.cycle is not None and not (self._in_head or self._in_body or unsent)
        if now - self._progress <= (self.timeout_keep_alive if idle else self.settings.client_timeout):
            self._watch = self.loop.call_later(self.settings.client_timeout / 4, self._check_progress)
        elif idle:
            self.transport.close()
        else:
            log("stalled client dropped", seconds=self.settings.client_timeout, sending=bool(unsent))
            self.transport.abort()
