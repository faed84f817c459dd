"""One run of a plan, from its inputs' arrival to its outputs' departure."""

from collections.abc import AsyncIterator, Sequence
from contextlib import suppress
from time import perf_counter
from types import TracebackType

import msgspec

from hipserve.api.buffers import numbers
from hipserve.api.call import Call
from hipserve.api.exchange import Exchange
from hipserve.api.metrics import Metrics
from hipserve.api.models import Model
from hipserve.api.ordering import Claim
from hipserve.api.reader import Reader
from hipserve.api.service import Service
from hipserve.api.transfer import Download, upload
from hipserve.errors import DeviceUnavailable
from hipserve.worker.connection import Job, Piece
from hipserve.worker.messages import Allocate, Free, Run

TRANSIT = "requests in flight"


def run_job(model: Model, call: Call, owner: str, wire: int | None, payload: Sequence[Piece], timed: bool) -> Job:
    request = Run(model.plan_key, call.layout_key, owner, wire, timed, call.layout if call.is_new else None)
    call.is_new = False

    def with_plan() -> Run:
        return msgspec.structs.replace(request, layout=call.layout, executable=model.artifact.executable)

    fetch = None if wire else slice(call.input_bytes, call.input_bytes + call.output_bytes)
    return Job(owner, request, payload, fetch, with_plan)


def measure(metrics: Metrics, device: str, job: Job, queued: float) -> bytes:
    """Counts a run that has just ended, and gives its part of Server-Timing."""
    waited, ran = job.started - queued, perf_counter() - job.started
    metrics.queue_seconds.observe(waited, device)
    metrics.run_seconds.observe(ran, device)
    timings = b"queue;dur=%.4f, run;dur=%.4f, " % (1000 * waited, 1000 * ran)
    return timings if job.value is None else b"%sdevice;dur=%.4f, " % (timings, 1000 * job.value)


class Execution:
    """Tensors that fit a handle's staging memory travel with the run. More go through a buffer of the request's own."""

    def __init__(
        self, service: Service, exchange: Exchange, model: Model, call: Call, place: Claim | None = None
    ) -> None:
        """`place` is one that the request already has in the order of its buffers."""
        self.service, self.exchange, self.model, self.call = service, exchange, model, call
        self.owner, self.device, self.connection = exchange.owner, model.device, model.device.connection
        self.staged = call.wire_bytes <= self.connection.staging_bytes
        self.claim = place
        self._payload: list[Piece] = []
        self._wire: int | None = None
        self._held = 0
        self._download: Download | None = None
        self.fetched = b""

    async def __aenter__(self) -> "Execution":
        self.device.admit(self.owner)
        if self.call.touches:
            order = self.service.buffers.orders[self.owner]
            self.claim = order.claim(self.call.touches, self.call.writes, self.claim)
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self.release()
        try:
            if self._download:
                await self._download.aclose()
            if self._wire:
                with suppress(DeviceUnavailable):
                    await self.connection.submit(Job(self.owner, Free(self._wire)))
        finally:
            self.device.leave(self.owner)
            if self._held:
                self.service.buffers.hold(self.owner, self.device, -self._held, TRANSIT)

    async def receive(self, body: Reader, inline: Sequence[bytes] = ()) -> None:
        """`inline` holds the inputs that came as JSON, in order."""
        pieces = self._inputs(body, inline)
        if self.staged:
            self._payload = [piece async for piece in pieces]
            return
        nbytes, wire = self.call.wire_bytes, next(numbers)
        self.service.buffers.hold(self.owner, self.device, nbytes, TRANSIT)
        self._held = nbytes
        await self.connection.submit(Job(self.owner, Allocate(wire, nbytes, self.owner, False, None)))
        self._wire = wire
        await upload(self.connection, self.owner, wire, 0, Reader(lambda: anext(pieces, b"")))

    async def _inputs(self, body: Reader, inline: Sequence[bytes]) -> AsyncIterator[Piece]:
        """The wire's inputs, with the gaps between them."""
        position, decoded = 0, iter(inline)
        for nbytes, offset, binary in self.call.sent:
            if offset is None:
                await body.skip(nbytes) if binary else next(decoded)
                continue
            if offset > position:
                yield bytes(offset - position)
            position = offset + nbytes
            if not binary:
                yield next(decoded)
            while binary and nbytes:
                piece = await body.exactly(nbytes)
                nbytes -= len(piece)
                yield piece
        await body.finish()

    async def wait_turn(self, timeout_microseconds: int = 0) -> None:
        self._queued = perf_counter()
        self._deadline = self._queued + timeout_microseconds / 1e6 if timeout_microseconds else None
        if self.claim:
            await self.claim.wait(self._deadline)

    async def run(self, timed: bool = False) -> None:
        call = self.call
        job = run_job(self.model, call, self.owner, self._wire, self._payload, timed)
        await self.connection.submit(job, self._deadline and max(self._deadline - perf_counter(), 0))
        self.exchange.timings += measure(self.service.metrics, self.device.name, job, self._queued)
        self.fetched = job.fetched
        if self._wire:
            self._download = Download(self.connection, self.owner, self._wire, call.input_bytes, call.output_bytes)

    def release(self) -> None:
        """Let the next request at the buffers."""
        if self.claim:
            self.claim.release()
            self.claim = None
            self.call.renew_buffers()

    def outputs(self) -> Reader:
        return Reader(self._download.next_piece) if self._download else Reader.of([self.fetched])

    async def reply_pieces(self, head: bytes, outputs: Reader) -> AsyncIterator[Piece]:
        """`head`, then the binary outputs without the gaps between them."""
        yield head
        for nbytes, offset, binary, _ in self.call.returned:
            if binary:
                await outputs.skip(offset - outputs.position)
            while binary and nbytes:
                piece = await outputs.exactly(nbytes)
                nbytes -= len(piece)
                yield piece
