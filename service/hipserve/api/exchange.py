"""One HTTP request and its reply, straight on ASGI."""

import itertools
import secrets
from collections import Counter
from collections.abc import AsyncIterator
from time import perf_counter
from typing import TYPE_CHECKING

from starlette.types import Message, Receive, Scope, Send

from hipserve.api.reader import Reader, too_long
from hipserve.errors import InvalidRequest, Overloaded
from hipserve.settings import Settings, named
from hipserve.worker.connection import Piece

if TYPE_CHECKING:
    from hipserve.api.http import GuardedProtocol

# Headers are lines, as they are sent. None holds a client's text.
JSON = b"content-type: application/json\r\n"
BINARY = b"content-type: application/octet-stream\r\n"
EXTENSION = "hipserve"  # of ASGI: the connection, the raw request, and its failure as a repeat

_PROCESS, _COUNTER = secrets.token_hex(4).encode(), itertools.count(1)


def next_request_id() -> bytes:
    return b"%s-%x" % (_PROCESS, next(_COUNTER))


def stamp(id: bytes, timings: bytes, seconds: float) -> bytes:
    """The headers of every reply."""
    return b"x-request-id: %s\r\nserver-timing: %stotal;dur=%.4f\r\n" % (id, timings, 1000 * seconds)


class Exchange:
    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings, held: Counter[str]) -> None:
        """`held` counts the bytes that each owner's requests keep in memory."""
        self.scope, self._receive, self._send, self._settings = scope, receive, send, settings
        self._held_by_owner, self._held = held, 0
        self.began = perf_counter()
        self.id = next_request_id()
        self.connection: GuardedProtocol
        self.connection, self.raw, self.failure = scope["extensions"][EXTENSION]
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

    def _stamp(self, status: int) -> bytes:
        self.status = status
        return stamp(self.id, self.timings, perf_counter() - self.began)

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            message["headers"] = [*message["headers"], *_pairs(self._stamp(message["status"]))]
        await self._send(message)

    async def reply(self, status: int, content: bytes, headers: bytes = JSON) -> None:
        headers += b"content-length: %d\r\n" % len(content)
        if not self.connection.reply_at_once(self.scope, status, headers + self._stamp(status), content):
            await self.send({"type": "http.response.start", "status": status, "headers": _pairs(headers)})
            await self._send({"type": "http.response.body", "body": content})

    async def stream(self, nbytes: int, pieces: AsyncIterator[Piece], headers: bytes = BINARY) -> None:
        headers += b"content-length: %d\r\n" % nbytes
        await self.send({"type": "http.response.start", "status": 200, "headers": _pairs(headers)})
        async for piece in pieces:
            await self._send({"type": "http.response.body", "body": piece, "more_body": True})
        await self._send({"type": "http.response.body"})


def _pairs(headers: bytes) -> list[list[bytes]]:
    return [line.split(b": ", 1) for line in headers.splitlines()]
