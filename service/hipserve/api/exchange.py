"""One HTTP request and its reply, straight on ASGI."""

import itertools
import secrets
from collections.abc import AsyncIterator, Sequence
from time import perf_counter
from typing import Any

import msgspec
from starlette.types import Message, Receive, Scope, Send

from hipserve.api.reader import Reader, too_long
from hipserve.errors import InvalidRequest
from hipserve.worker.connection import Piece

Headers = Sequence[tuple[bytes, bytes]]
JSON: Headers = ((b"content-type", b"application/json"),)
BINARY: Headers = ((b"content-type", b"application/octet-stream"),)

_PROCESS, _COUNTER = secrets.token_hex(4).encode(), itertools.count(1)


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, max_bytes: int) -> None:
        self.scope, self._receive, self._send, self._max_bytes = scope, receive, send, max_bytes
        self.began = perf_counter()
        self.id = b"%s-%x" % (_PROCESS, next(_COUNTER))
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.length = int(self.headers[b"content-length"]) if b"content-length" in self.headers else None
        self.owner = ""
        self.status = 0
        self.timings = b""  # Server-Timing, before the total
        self._received, self._more = 0, True

    def body(self) -> Reader:
        return Reader(self._next_piece)

    async def whole_body(self, limit: int, what: str, setting: str) -> bytes:
        if (self.length or 0) > limit:
            raise too_long(what, limit, setting)
        return await self.body().rest(limit, what, setting)

    async def _next_piece(self) -> bytes:
        while self._more:
            message = await self._receive()
            if message["type"] != "http.request":
                raise InvalidRequest(f"the connection closed after {self._received} bytes of the body")
            self._more = message["more_body"]
            if piece := message["body"]:
                self._received += len(piece)
                if self._received > self._max_bytes:
                    raise too_long("the body", self._max_bytes, "max_request_bytes")
                return piece
        return b""

    def note_time(self, name: bytes, seconds: float) -> None:
        self.timings += b"%s;dur=%.4f, " % (name, 1000 * seconds)

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            timings = b"%stotal;dur=%.4f" % (self.timings, 1000 * (perf_counter() - self.began))
            message["headers"] = [*message["headers"], (b"x-request-id", self.id), (b"server-timing", timings)]
        await self._send(message)

    async def reply(self, status: int, content: bytes = b"", headers: Headers = JSON) -> None:
        length = (b"content-length", b"%d" % len(content))
        await self.send({"type": "http.response.start", "status": status, "headers": (*headers, length)})
        await self._send({"type": "http.response.body", "body": content})

    async def reply_json(self, status: int, content: Any, headers: Headers = ()) -> None:
        await self.reply(status, msgspec.json.encode(content), (*JSON, *headers))

    async def stream(self, nbytes: int, pieces: AsyncIterator[Piece], headers: Headers = BINARY) -> None:
        length = (b"content-length", b"%d" % nbytes)
        await self.send({"type": "http.response.start", "status": 200, "headers": (*headers, length)})
        async for piece in pieces:
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        await self._send({"type": "http.response.body"})
