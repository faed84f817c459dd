"""Reads exact amounts from a stream of pieces, with no copy where none is asked for."""

from collections.abc import Awaitable, Callable, Iterable

from hipserve.errors import InvalidRequest, TooLarge
from hipserve.settings import named
from hipserve.worker.connection import Piece


class Reader:
    __slots__ = ("_held", "_source", "position")

    def __init__(self, source: Callable[[], Awaitable[Piece]]) -> None:
        """`source` gives an empty piece at the end, however often it is asked."""
        self._source = source
        self._held: Piece = b""
        self.position = 0

    @staticmethod
    def of(pieces: Iterable[Piece]) -> "Reader":
        remaining = filter(None, pieces)

        async def source() -> Piece:
            return next(remaining, b"")

        return Reader(source)

    async def some(self, most: int = 1 << 62) -> Piece:
        piece = self._held or await self._source()
        if len(piece) > most:
            view = memoryview(piece)
            piece, self._held = view[:most], view[most:]
        else:
            self._held = b""
        self.position += len(piece)
        return piece

    async def exactly(self, most: int) -> Piece:
        """At least one byte, which must be there."""
        if piece := await self.some(most):
            return piece
        raise InvalidRequest(f"the body ends after {self.position} bytes; at least {most} more were announced")

    async def take(self, nbytes: int) -> list[Piece]:
        pieces = []
        while nbytes:
            pieces.append(await self.exactly(nbytes))
            nbytes -= len(pieces[-1])
        return pieces

    async def read(self, nbytes: int) -> bytes:
        return b"".join(await self.take(nbytes))

    async def skip(self, nbytes: int) -> None:
        while nbytes:
            nbytes -= len(await self.exactly(nbytes))

    async def finish(self) -> None:
        if piece := await self.some():
            raise InvalidRequest(f"the body goes on past the {self.position - len(piece)} bytes that were announced")


def too_long(what: str, limit: int, setting: str) -> TooLarge:
    return TooLarge(f"{what} has over {limit} bytes, the limit of {named(setting)}")
