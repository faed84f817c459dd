"""The buffers of clients: whose they are, how long they live, and how much each owner may hold."""

import asyncio
import itertools
import os
import re
import secrets
from collections import Counter
from collections.abc import Callable, Iterable, Set
from contextlib import suppress
from dataclasses import dataclass, field
from time import perf_counter
from typing import TYPE_CHECKING

from hipserve.api.ordering import Claim, Order
from hipserve.errors import BufferLost, DeviceUnavailable, OutOfMemory, TooLarge, UnknownBuffer
from hipserve.graph.spelling import quote
from hipserve.logs import log
from hipserve.protocol import BufferInfo, BufferKind, BufferRequest
from hipserve.settings import Settings, named
from hipserve.worker.connection import Connection, Job
from hipserve.worker.messages import Allocate, Free
from hipserve.worker.supervisor import Supervisor

if TYPE_CHECKING:
    from hipserve.api.models import Binding

numbers = itertools.count(1)  # by which a worker knows buffers, plans and layouts; none is used twice


def new_id(connection: Connection) -> str:
    """It names the life of its worker, so that a later one can tell that it is lost."""
    return f"{connection.life}-{secrets.token_hex(12)}"


@dataclass(eq=False)
class Buffer:
    id: str
    number: int
    owner: str
    device: Supervisor
    connection: Connection
    nbytes: int
    kind: BufferKind
    ttl_seconds: float | None
    path: str | None = None
    alive: bool = True
    used: float = field(default_factory=perf_counter)
    bindings: set["Binding"] = field(default_factory=set)

    def is_stale(self, now: float) -> bool:
        return self.ttl_seconds is not None and now - self.used > self.ttl_seconds

    def describe(self) -> BufferInfo:
        return BufferInfo(self.id, self.nbytes, self.device.name, self.kind, self.ttl_seconds, self.path)


class Buffers:
    def __init__(self, settings: Settings, owners: Iterable[str], devices: Callable[[], Iterable[Supervisor]]) -> None:
        self.settings, self._devices = settings, devices
        self.orders = {owner: Order() for owner in owners}
        self._owned: dict[str, dict[str, Buffer]] = {owner: {} for owner in self.orders}
        self._held: Counter[tuple[str, Supervisor, str]] = Counter()
        self._shared_bytes = 0
        host_bytes = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        self._most_shared = settings.shared_memory_bytes or host_bytes // 4
        self._releases: set[asyncio.Task[None]] = set()

    def __len__(self) -> int:
        return sum(map(len, self._owned.values()))

    def of(self, owner: str) -> Iterable[Buffer]:
        return self._owned[owner].values()

    def among(self, owner: str, ids: Iterable[str]) -> dict[str, Buffer]:
        return {id: buffer for id in ids if (buffer := self._owned[owner].get(id))}

    def find(self, owner: str, id: str) -> Buffer:
        if buffer := self._owned[owner].get(id):
            buffer.used = perf_counter()
            return buffer
        self.raise_if_lost(id, "buffer")
        raise UnknownBuffer(f"you have no buffer {quote(id)}: it may have been freed, or have expired")

    def raise_if_lost(self, id: str, what: str) -> None:
        lives = {device.connection.life for device in self._devices() if device.ready}
        if re.fullmatch("[0-9a-f]{8}-[0-9a-f]{24}", id) and id[:8] not in lives:
            raise BufferLost(f"{what} {id} is lost: its device has restarted since it was made; make it again")

    def hold(self, owner: str, device: Supervisor, nbytes: int, what: str) -> None:
        """Count bytes against the owner's quota, or take them off. Each kind of `what` is counted by itself."""
        quota = self.settings.quota_bytes or device.budget // len(self._owned)
        if (held := self._held[owner, device, what]) + nbytes > quota:
            raise OutOfMemory(
                f"no room for {nbytes} bytes on {device.name}: your {what} hold {held}, "
                f"and your quota is {quota}, the limit of {named('quota_bytes')}"
            )
        self._held[owner, device, what] += nbytes

    async def create(self, owner: str, device: Supervisor, request: BufferRequest) -> Buffer:
        connection, nbytes, shared = device.connection, request.bytes, request.kind == "shared"
        if len(self._owned[owner]) >= (most := self.settings.max_buffers):
            raise TooLarge(f"you have {most} buffers, the limit of {named('max_buffers')}; free some")
        if shared and self._shared_bytes + nbytes > self._most_shared:
            raise OutOfMemory(
                f"no room for {nbytes} bytes of shared memory: {self._shared_bytes} of {self._most_shared} are in use, "
                f"the limit of {named('shared_memory_bytes')}"
            )
        id, number = new_id(connection), next(numbers)
        buffer = Buffer(id, number, owner, device, connection, nbytes, request.kind, request.ttl_seconds)
        self._count(buffer, 1)
        job = Job(owner, Allocate(number, nbytes, owner, True, id if shared else None))
        try:
            await connection.submit(job)
            connection.raise_if_ended()
        except BaseException:
            self._count(buffer, -1)
            raise
        buffer.path, buffer.used = job.value, perf_counter()
        self._owned[owner][id] = buffer
        return buffer

    def free(self, owner: str, buffers: Set[Buffer]) -> asyncio.Task[None]:
        """The ids end at once, and the memory once the work that came before is done."""
        for buffer in buffers:
            self._end(buffer)
        task = asyncio.create_task(self._release(buffers, self.orders[owner].claim(buffers, buffers)))
        self._releases.add(task)
        task.add_done_callback(self._releases.discard)
        return task

    def lose(self, connection: Connection) -> None:
        for buffer in [buffer for owned in self._owned.values() for buffer in owned.values()]:
            if buffer.connection is connection:
                self._end(buffer)
                self._count(buffer, -1)

    def expire(self) -> None:
        now = perf_counter()
        for owner, owned in self._owned.items():
            if stale := {buffer for buffer in owned.values() if buffer.is_stale(now)}:
                busy = set().union(*(stale & claim.touches for claim in self.orders[owner].claims))
                for buffer in stale:
                    buffer.used = now if buffer in busy else max([buffer.used, *(b.used for b in buffer.bindings)])
                if expired := {buffer for buffer in stale if buffer.is_stale(now)}:
                    log("buffers expired", owner=owner, count=len(expired), bytes=sum(b.nbytes for b in expired))
                    self.free(owner, expired)

    def _end(self, buffer: Buffer) -> None:
        buffer.alive = False
        del self._owned[buffer.owner][buffer.id]
        for binding in list(buffer.bindings):
            binding.end()

    def _count(self, buffer: Buffer, sign: int) -> None:
        self.hold(buffer.owner, buffer.device, sign * buffer.nbytes, "buffers")
        self._shared_bytes += sign * buffer.nbytes * (buffer.kind == "shared")

    async def _release(self, buffers: Set[Buffer], claim: Claim) -> None:
        try:
            await claim.wait()
            for buffer in buffers:
                with suppress(DeviceUnavailable):
                    await buffer.connection.submit(Job(buffer.owner, Free(buffer.number)))
        finally:
            claim.release()
            for buffer in buffers:
                self._count(buffer, -1)


class Reservation:
    """The buffers that a request names, from its arrival on. While its plan is loaded, nothing overtakes it on them."""

    def __init__(self, buffers: Buffers, owner: str, ids: Iterable[str] = ()) -> None:
        self._buffers, self.owner, self._found = buffers, owner, buffers.among(owner, ids)
        self.first = next(iter(self._found.values()), None)
        found = set(self._found.values())
        self.claim = buffers.orders[owner].claim(found, found) if found else None

    def find(self, id: str) -> Buffer:
        """Also one that has been freed since: its memory waits for the claim."""
        return self._found.get(id) or self._buffers.find(self.owner, id)

    def release(self) -> None:
        for buffer in self._found.values():
            buffer.used = perf_counter()
        if self.claim:
            self.claim.release()
