"""One life of a worker, as the front process sees it: its handles, and the fair queue before them."""

import asyncio
import mmap
import os
import secrets
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import msgspec

from hipserve.errors import DeviceUnavailable, HipserveError, Overloaded
from hipserve.settings import Settings, named
from hipserve.worker import memfd
from hipserve.worker.channel import Child, Link
from hipserve.worker.messages import Done, Request, Run, Start, Status, Tune

Piece = bytes | memoryview
encode = msgspec.msgpack.Encoder().encode
decode_done = msgspec.msgpack.Decoder(Done).decode


@dataclass(slots=True, eq=False)
class Job:
    """An operation holds a handle only while the worker performs it, so a slow client never does."""

    owner: str
    request: Request
    payload: Sequence[Piece] = ()  # goes to the start of the staging memory
    fetch: slice | None = None  # of the staging memory, for `fetched`
    with_plan: Callable[[], Run] | None = None  # the request for a worker that lacks the plan
    done: asyncio.Future[None] = field(init=False)
    started: float = 0
    value: Any = None
    fetched: bytes = b""

    @property
    def turn(self) -> tuple[str, bool]:
        """An owner's copies queue apart from its runs, so that they overlap."""
        return self.owner, type(self.request) is Run


class Connection:
    def __init__(self, device: str, settings: Settings, shared: bool) -> None:
        """On a `shared` device an owner has one run and one copy under way at most, so none waits for a flood."""
        self.device, self.settings, self._shared = device, settings, shared
        self.life = secrets.token_hex(4)
        self.status = Status()
        self.alive = True
        self.staging_bytes = settings.staging_bytes // mmap.PAGESIZE * mmap.PAGESIZE
        has_spare_cores = ":" in device and len(os.sched_getaffinity(0)) >= 4  # the CPU device needs them all
        self._busy_poll = settings.busy_poll * has_spare_cores
        self._loop = asyncio.get_running_loop()
        self.opened = asyncio.Event()  # or failed to
        self.ended: asyncio.Future[str] = self._loop.create_future()  # with the reason
        self._waiting: OrderedDict[tuple[str, bool], deque[Job]] = OrderedDict()  # whose turn is next comes first
        self._running: dict[int, Job] = {}
        self._idle = list(reversed(range(settings.handles)))  # the last one used is next: it holds the captures
        self._child: Child | None = None

    async def start(self) -> None:
        settings = self.settings
        # Only the control link tells of the end, so that the worker's last words come first.
        control = Link(self._on_status, lambda: self.end("its worker process died"))
        self._links = [Link(partial(self._on_done, handle), lambda: None) for handle in range(settings.handles)]
        descriptor = memfd.create("staging", settings.handles * self.staging_bytes)
        try:
            self._staging = mmap.mmap(descriptor, 0)
            self._child = await Child.start("hipserve.worker.process", [control, *self._links], [descriptor])
        finally:
            os.close(descriptor)
        limits = settings.device_memory_bytes, settings.plan_cache_bytes, self._busy_poll
        control.send(encode(Start(self.device, descriptor, self.staging_bytes, *limits)))

    @property
    def pid(self) -> int | None:
        return self._child.process.pid if self._child and self.alive else None

    @property
    def handles_in_use(self) -> int:
        return len(self._running)

    @property
    def queued(self) -> int:
        return sum(map(len, self._waiting.values()))

    def submit(self, job: Job, patience: float | None = None) -> asyncio.Future[None]:
        """The job fails if it has not started after `patience` seconds."""
        job.done = self._loop.create_future()
        if not self.alive:
            job.done.set_exception(self._unavailable())
        elif self._idle and not self._shared:
            self._start(job)
        else:
            self._waiting.setdefault(job.turn, deque()).append(job)
            self._dispatch()
            if patience is not None and not job.started:
                timer = self._loop.call_later(patience, self._expire, job)
                job.done.add_done_callback(lambda _: timer.cancel())
        return job.done

    def check_deadlines(self) -> None:
        for job in list(self._running.values()):
            setting = "compile_timeout" if type(job.request) is Tune else "run_timeout"
            if perf_counter() - job.started > (limit := getattr(self.settings, setting)):
                self.end(f"an operation took over {limit:g} s, the limit of {named(setting)}")

    def end(self, reason: str) -> None:
        if not self.alive:
            return
        self.alive = False
        self.ended.set_result(reason)
        self.opened.set()
        if self._child:
            self._child.kill()
            self._staging.close()
        for job in [*self._running.values(), *(job for jobs in self._waiting.values() for job in jobs)]:
            if not job.done.done():
                job.done.set_exception(self._unavailable())
        self._running.clear()
        self._waiting.clear()

    async def close(self) -> None:
        self.end("the service is stopping")
        if self._child:
            await self._child.process.wait()

    def raise_if_ended(self) -> None:
        if not self.alive:
            raise self._unavailable()

    def _unavailable(self) -> DeviceUnavailable:
        return DeviceUnavailable(f"{self.device} is restarting, and its buffers are lost: {self.ended.result()}")

    def _expire(self, job: Job) -> None:
        if not job.started and not job.done.done():
            self._waiting[job.turn].remove(job)
            if not self._waiting[job.turn]:
                del self._waiting[job.turn]
            job.done.set_exception(timed_out())

    def _dispatch(self) -> None:
        while self._idle and self._waiting:
            busy = {job.turn for job in self._running.values()} if self._shared else ()
            turn = next((turn for turn in self._waiting if turn not in busy), None)
            if turn is None:
                return
            jobs = self._waiting.pop(turn)
            self._start(jobs.popleft())
            if jobs:
                self._waiting[turn] = jobs

    def _start(self, job: Job) -> None:
        handle = self._idle.pop()
        self._running[handle] = job
        job.started = perf_counter()
        position, staging = handle * self.staging_bytes, self._staging
        for piece in job.payload:
            staging[position : (position := position + len(piece))] = piece
        self._links[handle].send(encode(job.request))
        if self._busy_poll and len(self._running) == 1:
            self._stay_awake(job)

    def _stay_awake(self, job: Job) -> None:
        """Waking a core takes longer than a small run. A loop with a callback to make does not sleep."""
        if not job.done.done() and perf_counter() - job.started < self._busy_poll:
            self._loop.call_soon(self._stay_awake, job)

    def _on_done(self, handle: int, message: bytes) -> None:
        if not self.alive:
            return
        done, job = decode_done(message), self._running[handle]
        if done.lacks_plan:
            assert job.with_plan
            return self._links[handle].send(encode(job.with_plan()))
        if job.done.cancelled():
            pass
        elif done.error:
            job.done.set_exception(HipserveError.by_code[done.error[0]](done.error[1]))
        else:
            job.value = done.value
            if job.fetch:
                base = handle * self.staging_bytes
                job.fetched = self._staging[base + job.fetch.start : base + job.fetch.stop]
            job.done.set_result(None)
        del self._running[handle]
        self._idle.append(handle)
        if self._shared and job.turn in self._waiting:
            self._waiting.move_to_end(job.turn)
        self._dispatch()

    def _on_status(self, message: bytes) -> None:
        status = msgspec.msgpack.decode(message, type=Status)
        if status.failure:
            return self.end(status.failure)
        self.status = status
        self.opened.set()


def timed_out() -> Overloaded:
    return Overloaded("the request waited in the queue for longer than its parameter `timeout`; nothing was written")
