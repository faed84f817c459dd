"""A multipart body, part by part as it arrives. Nothing is spooled to disk or decoded as text."""

from collections import deque

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException

from hipserve.api.exchange import Exchange
from hipserve.api.reader import Reader
from hipserve.errors import InvalidRequest
from hipserve.worker.connection import Piece


class Multipart:
    def __init__(self, exchange: Exchange) -> None:
        kind, options = parse_options_header(exchange.headers.get(b"content-type"))
        if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
            raise HTTPException(415, "the body must be multipart/form-data, with the parts `graph` and `inputs`")
        self._body = exchange.body()
        self._events: deque[str | Piece | None] = deque()  # the name of a part, its data, or the end
        try:
            self._parser = MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._on_header_text,
                    "on_header_value": self._on_header_value,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": self._on_data,
                    "on_end": lambda: self._events.append(None),
                },
            )
        except FormParserError as error:
            raise InvalidRequest(f"the multipart boundary is wrong: {error}") from None
        self._field, self._value, self._name = b"", b"", ""

    async def next_part(self) -> str | None:
        """Skips what is left of the current part."""
        while await self._piece():
            pass
        return None if self._events[0] is None else str(self._events.popleft())

    def part(self) -> Reader:
        return Reader(self._piece)

    async def _piece(self) -> Piece:
        while not self._events:
            if not (data := await self._body.some()):
                raise InvalidRequest(f"the multipart body is cut off after {self._body.position} bytes")
            try:
                self._parser.write(bytes(data))
            except FormParserError as error:
                raise InvalidRequest(f"the multipart body is malformed: {error}") from None
        if isinstance(event := self._events[0], bytes | memoryview):
            self._events.popleft()
            return event
        return b""

    def _on_header_text(self, data: bytes, start: int, end: int) -> None:
        self._field += data[start:end]

    def _on_header_value(self, data: bytes, start: int, end: int) -> None:
        self._value += data[start:end]

    def _on_header_end(self) -> None:
        if self._field.lower() == b"content-disposition":
            self._name = parse_options_header(self._value)[1].get(b"name", b"").decode("latin-1")
        self._field = self._value = b""

    def _on_headers_finished(self) -> None:
        self._events.append(self._name)
        self._name = ""

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if end > start:
            self._events.append(memoryview(bytes(data))[start:end])
