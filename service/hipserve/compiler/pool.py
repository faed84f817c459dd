"""Processes that run functions for the front process. One that crashes or overruns costs only the call it had."""

import asyncio
import gc
import logging
import pickle
import resource
from collections.abc import Callable
from typing import Any, NoReturn

from hipserve.errors import HipserveError, Internal, TooLarge
from hipserve.logs import log
from hipserve.settings import Settings, named
from hipserve.worker.channel import Child, Link, adopt

IDLE_SECONDS = 60
ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}  # each thread's stack counts against the limit


class Helper:
    """One process of a pool."""

    def __init__(self) -> None:
        self.alive = True
        self.retirement: asyncio.TimerHandle | None = None
        self._replies: asyncio.Queue[bytes | None] = asyncio.Queue()
        self._link = Link(self._replies.put_nowait, self._on_close)

    async def start(self, memory_bytes: int) -> None:
        self.child = await Child.start(__name__, [self._link], variables=ONE_THREAD)
        self._link.send(pickle.dumps(memory_bytes))

    async def call(self, message: bytes) -> bytes | None:
        self._link.send(message)
        return await self._replies.get()

    def _on_close(self) -> None:
        self.alive = False
        self._replies.put_nowait(None)


class Pool:
    """Starts processes as calls need them, and ends those that stay idle, down to `keep`."""

    def __init__(self, size: int, settings: Settings, keep: int = 0) -> None:
        self.size, self.settings, self._keep = size, settings, keep
        self._slots = asyncio.Semaphore(size)
        self._helpers: set[Helper] = set()
        self._idle: list[Helper] = []

    async def run[**Parameters, Result](
        self, function: Callable[Parameters, Result], *args: Parameters.args, **kwargs: Parameters.kwargs
    ) -> Result:
        task, limit = function.__name__, self.settings.compile_timeout
        async with self._slots:
            helper = await self._take()
            reply = None
            try:
                async with asyncio.timeout(limit):
                    reply = await helper.call(pickle.dumps((function, args, kwargs)))
            except TimeoutError:
                raise TooLarge(f"{task} took over {limit:g} s, the limit of {named('compile_timeout')}") from None
            finally:
                self._rest(helper) if reply else self._dismiss(helper)
        if reply is None:
            raise Internal(
                f"the compiler crashed in {task}; it may have needed more memory than {named('compile_memory_bytes')}"
            )
        result, error = pickle.loads(reply)
        if error:
            raise error
        return result

    async def close(self) -> None:
        for helper in list(self._helpers):
            self._dismiss(helper)
            await helper.child.process.wait()

    async def _take(self) -> Helper:
        while self._idle:
            helper = self._idle.pop()
            if helper.retirement:
                helper.retirement.cancel()
            if helper.alive:
                return helper
            self._dismiss(helper)
        helper = Helper()
        await helper.start(self.settings.compile_memory_bytes)
        self._helpers.add(helper)
        return helper

    def _rest(self, helper: Helper) -> None:
        self._idle.append(helper)
        helper.retirement = asyncio.get_running_loop().call_later(IDLE_SECONDS, self._retire, helper)

    def _retire(self, helper: Helper) -> None:
        if len(self._helpers) > self._keep:
            self._idle.remove(helper)
            self._dismiss(helper)

    def _dismiss(self, helper: Helper) -> None:
        self._helpers.discard(helper)
        helper.child.kill()


def attempt(message: bytes, memory_bytes: int) -> tuple[Any, HipserveError | None]:
    try:
        function, args, kwargs = pickle.loads(message)
        return function(*args, **kwargs), None
    except HipserveError as error:
        return None, error
    except MemoryError:
        return None, TooLarge(f"this needs over {memory_bytes} bytes, the limit of {named('compile_memory_bytes')}")
    except Exception as error:
        log("compile task failed", logging.ERROR, error)
        return None, Internal(f"the compiler raised {type(error).__name__}: {str(error)[:500]}")


def main() -> NoReturn:
    (channel,) = adopt()
    memory_bytes = pickle.loads(channel.receive())
    resource.setrlimit(resource.RLIMIT_DATA, (memory_bytes, memory_bytes))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    gc.set_threshold(50_000)  # a graph is many objects and little garbage
    while True:
        channel.send(pickle.dumps(attempt(channel.receive(), memory_bytes)))


if __name__ == "__main__":
    main()
