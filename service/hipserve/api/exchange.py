"""One HTTP request and its reply, straight on ASGI."""

import itertools
import secrets
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from time import perf_counter
from typing import Any

import msgspec
from starlette.types import Message, Receive, Scope, Send

from hipserve.api.reader import Reader, too_long
from hipserve.errors import InvalidRequest, Overloaded
from hipserve.settings import Settings, named
from hipserve.worker.connection import Piece

Headers = Sequence[tuple[bytes, bytes]]
JSON: Headers = ((b"content-type", b"application/json"),)
BINARY: Headers = ((b"content-type", b"application/octet-stream"),)

_PROCESS, _COUNTER = secrets.token_hex(4).encode(), itertools.count(1)


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings, held: Counter[str]) -> None:
        """`held` counts the bytes that each owner's requests keep in memory."""
        self.scope, self._receive, self._send, self._settings = scope, receive, send, settings
        self._held_by_owner, self._held = held, 0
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

    async def collect(self, source: Reader, what: str, setting: str, announced: int | None = None) -> bytes:
        """All that `source` has left, within the limit of that name."""
        limit, pieces, start = getattr(self._settings, setting), [], source.position
        if (announced or 0) > limit:
            raise too_long(what, limit, setting)
        while piece := await source.some():
            if source.position - start > limit:
                raise too_long(what, limit, setting)
            self.hold(len(piece))
            pieces.append(piece)
        return b"".join(pieces)

    def hold(self, nbytes: int) -> None:
        """Count bytes that stay in memory until `close`, unlike those that stream to a device."""
        self._held += nbytes
        self._held_by_owner[self.owner] += nbytes
        if self._held > (most := self._settings.max_held_bytes):
            raise too_long("what cannot stream of this request", most, "max_held_bytes")
        if self._held_by_owner[self.owner] > most:
            raise Overloaded(f"your requests hold over {most} bytes, the limit of {named('max_held_bytes')}; try again")

    def close(self) -> None:
        if self._held:
            self._held_by_owner[self.owner] -= self._held

    async def _next_piece(self) -> bytes:
        while self._more:
            message = await self._receive()
            if message["type"] != "http.request":
                raise InvalidRequest(f"the connection closed after {self._received} bytes of the body")
            self._more = message["more_body"]
            if piece := message["body"]:
                self._received += len(piece)
                if self._received > (most := self._settings.max_request_bytes):
                    raise too_long("the body", most, "max_request_bytes")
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
