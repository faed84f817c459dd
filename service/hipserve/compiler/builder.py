"""The steps from a posted graph to a compiled plan. The work is done in the pools; this only orders it."""

import asyncio
import hashlib
import logging
import os
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Coroutine, Hashable
from dataclasses import fields
from typing import Any

from hipserve.compiler import tasks
from hipserve.compiler.artifact import Artifact, Record
from hipserve.compiler.disk_cache import DiskCache
from hipserve.compiler.pool import Pool
from hipserve.compiler.tasks import Drafted, Store
from hipserve.engines import Source
from hipserve.errors import HipserveError, Overloaded
from hipserve.graph import GraphLimits
from hipserve.logs import log
from hipserve.planner import Options
from hipserve.planner.plan import Trial
from hipserve.protocol import CacheLevel
from hipserve.settings import Settings, default_cache_dir, named
from hipserve.target import Binary, Target

Tuner = Callable[[Trial, dict[str, Binary]], Awaitable[int]]

REMEMBERED_GRAPHS = 4096


class Flights[Result]:
    """Work that is done once however many ask for it at a time, and goes on if they leave."""

    def __init__(self, limit: int | None = None) -> None:
        self._limit = limit
        self._tasks: dict[Hashable, asyncio.Task[Result]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._tasks

    async def join(self, key: Hashable, work: Callable[[], Coroutine[Any, Any, Result]]) -> Result:
        if key not in self._tasks:
            if len(self._tasks) == self._limit:
                raise Overloaded(
                    f"{self._limit} graphs are being built, the limit of {named('max_builds')}; try again in a moment"
                )
            self._tasks[key] = asyncio.create_task(work())
            self._tasks[key].add_done_callback(lambda _: self._tasks.pop(key))
        return await asyncio.shield(self._tasks[key])


class Builder:
    def __init__(self, settings: Settings) -> None:
        self.disk = DiskCache(settings.cache_dir or default_cache_dir(), settings.disk_cache_bytes)
        self.disk.open()
        self.limits = GraphLimits(**{limit.name: getattr(settings, limit.name) for limit in fields(GraphLimits)})
        compilers = settings.compilers or min(len(os.sched_getaffinity(0)), 16)
        self.compilers = Pool(compilers, settings)
        # Apart from the compilers, so that a cached plan never waits for another graph's kernels.
        self.planners = Pool(max(2, compilers // 4), settings, keep=1)
        self.kernels_compiled = 0
        self._ids: OrderedDict[bytes, tuple[str, Options]] = OrderedDict()
        self._reads: Flights[Any] = Flights(settings.max_builds)
        self._kernels: Flights[dict[str, Binary]] = Flights()

    async def close(self) -> None:
        await self.compilers.close()
        await self.planners.close()

    async def read(self, graph: bytes, options: Options) -> Record:
        """Bytes that were posted lately are not decoded again."""
        key = await _digest(graph, options)
        if (found := self._ids.get(key)) is None:
            found = await self._reads.join(
                key, lambda: self.planners.run(tasks.read_graph, graph, options, self.limits)
            )
            self._ids[key] = found
            if len(self._ids) > REMEMBERED_GRAPHS:
                self._ids.popitem(last=False)
        return Record(found[0], graph, found[1])

    async def find(self, id: str) -> Record | None:
        return await self._reads.join(id, lambda: self.planners.run(tasks.find_record, self.disk, id))

    async def query(self, graph: bytes, options: Options, target: Target) -> bytes:
        return await self._reads.join(
            (await _digest(graph, options), target),
            lambda: self.planners.run(tasks.query_engines, graph, options, target, self.limits),
        )

    async def build(self, record: Record, target: Target, tuner: Tuner | None = None) -> tuple[Artifact, CacheLevel]:
        """Options that ask for benchmarking need a tuner."""
        store = Store(self.disk, target)
        if artifact := await self.planners.run(tasks.find_plan, store, record):
            return artifact, "disk"
        binaries: dict[str, Binary] = {}
        drafted = await self.planners.run(tasks.plan_graph, store, record, self.limits, {})
        await self._compile(store, drafted, binaries, required=not drafted.trials)
        if drafted.trials:
            assert tuner
            choices = {trial.key: await _tune(trial, binaries, tuner) for trial in drafted.trials}
            drafted = await self.planners.run(tasks.plan_graph, store, record, self.limits, choices)
            await self._compile(store, drafted, binaries, required=True)
        needed = {digest: binaries[digest] for digest in drafted.kernels}
        return await self.planners.run(tasks.link_plan, store, record, drafted.plan, needed), "miss"

    async def _compile(self, store: Store, drafted: Drafted, binaries: dict[str, Binary], required: bool) -> None:
        """A kernel that does not compile fails the build only if the plan needs it. A candidate just drops out."""
        binaries |= drafted.binaries
        missing = {digest: source for digest, source in drafted.missing.items() if digest not in binaries}
        if store.target.backend in ("cpu", "interpreter"):  # their kernels are only packed
            binaries |= await self.planners.run(tasks.compile_kernels, store, missing)
            self.kernels_compiled += len(missing)
            return

        async def compile_one(source: Source) -> dict[str, Binary]:
            compiled = await self.compilers.run(tasks.compile_kernels, store, {source.digest: source})
            self.kernels_compiled += 1
            return compiled

        async def compile_some() -> None:
            while missing:
                digest, source = missing.popitem()
                try:
                    binaries.update(await self._kernels.join((digest, store.target), lambda: compile_one(source)))  # noqa: B023
                except HipserveError as error:
                    if required and digest in drafted.kernels:
                        missing.clear()
                        raise
                    log("candidate not compiled", logging.WARNING, kernel=source.name, reason=str(error))

        # No more at once than there are compilers, so that the kernels of several graphs take turns.
        await asyncio.gather(*(compile_some() for _ in range(self.compilers.size)))


async def _tune(trial: Trial, binaries: dict[str, Binary], tuner: Tuner) -> int:
    compiled = [index for index, candidate in enumerate(trial.candidates) if candidate.kernels <= binaries.keys()]
    if len(compiled) < 2:
        return compiled[0] if compiled else 0
    candidates = tuple(trial.candidates[index] for index in compiled)
    needed = {digest: binaries[digest] for candidate in candidates for digest in candidate.kernels}
    return compiled[await tuner(Trial(trial.key, candidates), needed)]


async def _digest(graph: bytes, options: Options) -> bytes:
    digest = await asyncio.to_thread(hashlib.sha256, graph) if len(graph) > 1 << 20 else hashlib.sha256(graph)
    return digest.digest() + repr(options).encode()
