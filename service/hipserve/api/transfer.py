"""Moves bytes between a stream and a buffer in pieces, each crossing to the device while the next is on the network."""

import asyncio
from collections.abc import AsyncIterator

from hipserve.api.reader import Reader
from hipserve.worker.connection import Connection, Job, Piece
from hipserve.worker.messages import Read, Write


async def upload(
    connection: Connection, owner: str, buffer: int, offset: int, source: Reader, most: int = 1 << 62
) -> None:
    """Writes what `source` has, up to `most` bytes. No write is under way once this returns or raises."""
    writing, end = None, offset + most
    try:
        while offset < end:
            pieces, nbytes, room = [], 0, min(connection.staging_bytes, end - offset)
            while nbytes < room and (piece := await source.some(room - nbytes)):
                pieces.append(piece)
                nbytes += len(piece)
            if not nbytes:
                break
            if writing:
                await writing
            writing = connection.submit(Job(owner, Write(buffer, offset, nbytes), pieces))
            offset += nbytes
    finally:
        if writing:
            await writing


class Download:
    """Close it before its buffer is freed or written: it reads one piece ahead."""

    def __init__(self, connection: Connection, owner: str, buffer: int, offset: int, nbytes: int) -> None:
        self._connection, self._owner, self._buffer = connection, owner, buffer
        self._offset, self._end = offset, offset + nbytes
        self._ahead = self._request()

    def _request(self) -> Job | None:
        if not (nbytes := min(self._connection.staging_bytes, self._end - self._offset)):
            return None
        job = Job(self._owner, Read(self._buffer, self._offset, nbytes), fetch=slice(0, nbytes))
        self._connection.submit(job)
        self._offset += nbytes
        return job

    async def next_piece(self) -> bytes:
        if not (job := self._ahead):
            return b""
        await job.done
        self._ahead = self._request()
        return job.fetched

    async def starting_with(self, piece: Piece) -> AsyncIterator[Piece]:
        while piece:
            yield piece
            piece = await self.next_piece()

    async def aclose(self) -> None:
        if self._ahead:
            await asyncio.gather(self._ahead.done, return_exceptions=True)
