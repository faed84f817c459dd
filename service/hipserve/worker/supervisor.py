"""Keeps one device served: starts its worker, ends one that hangs, and starts the next."""

import asyncio
import logging
from collections import Counter
from collections.abc import Callable
from time import monotonic

from hipserve.errors import DeviceUnavailable, Overloaded
from hipserve.logs import log
from hipserve.protocol import DeviceInfo
from hipserve.settings import Settings, StartError, named
from hipserve.worker.connection import Connection

OPEN_SECONDS = 120
STEADY_SECONDS = 10  # a worker that lived this long is replaced at once
LONGEST_PAUSE = 30


class Supervisor:
    def __init__(self, name: str, settings: Settings, shared: bool, on_loss: Callable[[Connection], None]) -> None:
        self.name, self.settings, self._shared, self._on_loss = name, settings, shared, on_loss
        self.restarts = 0
        self.ready = False
        self._admitted: Counter[str] = Counter()
        self._watcher: asyncio.Task[None] | None = None
        self._connection = Connection(name, settings, shared)

    async def start(self) -> None:
        if not await self._open():
            raise StartError(f"device {self.name!r} cannot start: {self._connection.ended.result()}")
        status = self._connection.status
        self.target, self.product, self.budget = status.target, status.product, status.budget_bytes
        self._watcher = asyncio.create_task(self._watch())

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        await self._connection.close()

    @property
    def connection(self) -> Connection:
        if not self.ready:
            raise DeviceUnavailable(f"{self.name} is restarting; try again in a moment")
        return self._connection

    def has_room(self, owner: str) -> bool:
        return self.ready and self._admitted[owner] < self.settings.max_queue

    def admit(self, owner: str) -> None:
        """Count a request until `leave`. Nothing that it does later is refused for overload."""
        if self._admitted[owner] >= self.settings.max_queue:
            raise Overloaded(
                f"you have {self.settings.max_queue} unfinished requests on {self.name}, "
                f"the limit of {named('max_queue')}; try again in a moment"
            )
        self._admitted[owner] += 1

    def leave(self, owner: str) -> None:
        self._admitted[owner] -= 1

    def describe(self) -> DeviceInfo:
        connection, status = self._connection, self._connection.status
        return DeviceInfo(
            name=self.name,
            target=self.target,
            product=self.product,
            ready=self.ready,
            pid=connection.pid,
            restarts=self.restarts,
            memory_budget_bytes=self.budget,
            memory_used_bytes=status.used_bytes,
            memory_idle_bytes=status.idle_bytes,
            handles=self.settings.handles,
            handles_in_use=connection.handles_in_use,
            queued=connection.queued,
            plans_loaded=status.plans,
            captures=status.captures,
        )

    async def _open(self) -> bool:
        connection = self._connection
        try:
            await connection.start()
            await asyncio.wait_for(connection.opened.wait(), OPEN_SECONDS)
        except TimeoutError:
            connection.end(f"it did not open within {OPEN_SECONDS} s")
        except OSError as error:
            connection.end(f"its worker process did not start: {error}")
        if connection.alive:
            self.ready = True
            log("device ready", device=self.name, target=connection.status.target, worker=connection.pid)
            connection.ended.add_done_callback(self._lose)
        return connection.alive

    def _lose(self, _: asyncio.Future[str]) -> None:
        self.ready = False
        self._on_loss(self._connection)

    async def _watch(self) -> None:
        pause = 0.0
        while True:
            connection, born = self._connection, monotonic()
            while connection.alive:
                await asyncio.wait([connection.ended], timeout=0.1)
                connection.check_deadlines()
            if monotonic() - born > STEADY_SECONDS:
                pause = 0
            self.restarts += 1
            log("device lost", logging.ERROR, device=self.name, reason=connection.ended.result(), pause=pause)
            await asyncio.sleep(pause)
            pause = min(max(2 * pause, 0.25), LONGEST_PAUSE)
            self._connection = Connection(self.name, self.settings, self._shared)
            await self._open()
