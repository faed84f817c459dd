"""The plans of each device in memory, bounded in bytes, over the builder and its disk cache."""

import asyncio
import re
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterator
from functools import partial
from time import perf_counter

import msgspec

from hipserve.api.metrics import Metrics
from hipserve.api.models import Model
from hipserve.compiler import tasks
from hipserve.compiler.artifact import Record
from hipserve.compiler.builder import Builder, Flights
from hipserve.errors import TooLarge, UnknownPlan
from hipserve.graph.spelling import quote
from hipserve.logs import log
from hipserve.planner.plan import Trial
from hipserve.protocol import CacheLevel
from hipserve.settings import Settings, named
from hipserve.target import Binary, Target
from hipserve.worker.connection import Job
from hipserve.worker.messages import Tune
from hipserve.worker.supervisor import Supervisor

TUNER = "(tuner)"  # has a turn in the queue like an owner


class Plans:
    def __init__(self, settings: Settings, builder: Builder, metrics: Metrics) -> None:
        self.settings, self.builder, self.metrics = settings, builder, metrics
        self._models: defaultdict[Supervisor, OrderedDict[str, Model]] = defaultdict(OrderedDict)
        self._nbytes: Counter[Supervisor] = Counter()
        self._builds: Flights[tuple[Model, CacheLevel]] = Flights(settings.max_builds)
        self._tuning: defaultdict[Supervisor, asyncio.Lock] = defaultdict(asyncio.Lock)

    def __iter__(self) -> Iterator[Model]:
        return (model for models in self._models.values() for model in models.values())

    def cached(self, id: str, device: Supervisor) -> Model | None:
        models = self._models[device]
        if model := models.get(id):
            models.move_to_end(id)
        return model

    async def build(self, record: Record, device: Supervisor) -> tuple[Model, CacheLevel]:
        level: CacheLevel = "memory"
        if not (model := self.cached(record.id, device)):
            joined = (record.id, device) in self._builds
            model, level = await self._builds.join((record.id, device), partial(self._build, record, device))
            level = "memory" if joined else level
        self.metrics.plan_lookups[device.name, level] += 1
        return model, level

    async def find(self, id: str, device: Supervisor) -> tuple[Model, CacheLevel]:
        return await self.build(await self._record(id), device)

    async def drop(self, id: str) -> None:
        await self._record(id)
        await self.builder.planners.run(tasks.forget_plan, self.builder.disk, id)
        for device in self._models:
            self._evict(id, device)

    async def _record(self, id: str) -> Record:
        for models in self._models.values():
            if id in models:
                return models[id].artifact.record
        if re.fullmatch("[0-9a-f]{32}", id) and (record := await self.builder.find(id)):
            return record
        raise UnknownPlan(f"there is no plan {quote(id)}; post its graph to /v2/plans")

    async def _build(self, record: Record, device: Supervisor) -> tuple[Model, CacheLevel]:
        began = perf_counter()
        artifact, level = await self.builder.build(record, Target.named(device.target), partial(self._tune, device))
        seconds = perf_counter() - began
        self.metrics.compile_seconds.observe(seconds, device.name, level)
        log("plan built", plan=record.id, device=device.name, cache=level, seconds=round(seconds, 3))
        needs = max([artifact.plan.workspace_bytes, *(port.nbytes for port in artifact.plan.ports)])
        if needs > device.budget:
            raise TooLarge(
                f"the plan needs {needs} bytes in one piece, but {device.name} has {device.budget}, "
                f"the limit of {named('device_memory_bytes')}"
            )
        models = self._models[device]
        while models and self._nbytes[device] + artifact.nbytes > self.settings.plan_cache_bytes:
            self._evict(next(iter(models)), device)
        models[record.id] = Model(artifact, device)
        self._nbytes[device] += artifact.nbytes
        return models[record.id], level

    def _evict(self, id: str, device: Supervisor) -> None:
        if model := self._models[device].pop(id, None):
            self._nbytes[device] -= model.artifact.nbytes

    async def _tune(self, device: Supervisor, trial: Trial, binaries: dict[str, Binary]) -> int:
        job = Job(TUNER, Tune(msgspec.msgpack.encode(trial), binaries))
        async with self._tuning[device]:  # two at once would spoil each other's times
            await device.connection.submit(job)
        return job.value
