"""The state of a running service, which the routes share."""

import asyncio
from collections.abc import Callable, Mapping
from time import perf_counter
from typing import Any

from hipserve.api.access import Access
from hipserve.api.buffers import Buffer, Buffers
from hipserve.api.json_body import QUICK_JSON_BYTES
from hipserve.api.metrics import Metrics
from hipserve.api.models import Binding, Model
from hipserve.api.placement import place
from hipserve.api.plans import Plans
from hipserve.compiler import tasks
from hipserve.compiler.builder import Builder
from hipserve.compiler.pool import Pool
from hipserve.errors import HipserveError, InvalidRequest, TooLarge, UnknownDevice, UnknownPlan
from hipserve.graph.spelling import quote
from hipserve.protocol import Bound
from hipserve.runtime import find_devices
from hipserve.settings import Settings, StartError, named
from hipserve.worker.supervisor import Supervisor

EXPIRY_SECONDS = 0.25
BINDING_FORM = '{"w": {"buffer": ID, "offset": 0}, ...}'


class Service:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.access = Access(settings)
        self.builder = Builder(settings)
        self.devices: dict[str, Supervisor] = {}
        self.buffers = Buffers(settings, self.access.owners, self.devices.values)
        self.bindings: dict[str, dict[str, Binding]] = {owner: {} for owner in self.access.owners}
        self.metrics = Metrics(self)
        self.plans = Plans(settings, self.builder, self.metrics)
        self.draining = False
        self.in_flight = 0
        self._expiry: asyncio.Task[None] | None = None

    async def start(self) -> None:
        try:
            self.engines, _ = await asyncio.gather(self.builder.planners.run(tasks.list_engines), self._start_devices())
        except HipserveError as error:
            raise StartError(str(error)) from None
        self._expiry = asyncio.create_task(self._expire_buffers())

    async def close(self) -> None:
        if self._expiry:
            self._expiry.cancel()
        await asyncio.gather(self.builder.close(), *(device.close() for device in self.devices.values()))

    @property
    def ready(self) -> bool:
        return not self.draining and any(device.ready for device in self.devices.values())

    def device(self, name: str | None) -> Supervisor:
        if name is None:
            return next(iter(self.devices.values()))
        if name not in self.devices:
            raise UnknownDevice(f"there is no device {quote(name)}; this service has {', '.join(self.devices)}")
        return self.devices[name]

    async def model(self, owner: str, id: str, device_name: str | None = None, buffer: Buffer | None = None) -> Model:
        """A binding, or a plan on the device of `buffer`, else on the one named, else on the first."""
        if "-" in id:
            return self.binding(owner, id)
        device = self.device(device_name)
        device = buffer.device if buffer else device
        model = self.plans.cached(id, device) or (await self.plans.find(id, device))[0]
        if buffer:
            buffer.connection.raise_if_ended()  # while the plan was loaded
        return model

    def binding(self, owner: str, id: str) -> Binding:
        if binding := self.bindings[owner].get(id):
            binding.used = perf_counter()
            return binding
        self.buffers.raise_if_lost(id, "binding")
        raise UnknownPlan(f"you have no plan or binding {quote(id)}; a binding ends with any of its buffers")

    async def bind(self, owner: str, id: str, tensors: Mapping[str, Bound]) -> Binding:
        settings = self.settings
        if not tensors:
            raise InvalidRequest(f"a binding needs a tensor, as in {BINDING_FORM}")
        if len(tensors) > (most := settings.max_binding_tensors):
            raise TooLarge(f"the binding has {len(tensors)} tensors; {named('max_binding_tensors')} allows {most}")
        first = None if "-" in id else self.buffers.find(owner, next(iter(tensors.values())).buffer)
        model = await self.model(owner, id, buffer=first)
        if len(self.bindings[owner]) >= settings.max_bindings:
            raise TooLarge(
                f"you have {settings.max_bindings} bindings, the limit of {named('max_bindings')}; drop some"
            )
        placements = dict(model.bound)
        for name, bound in tensors.items():
            if (position := model.position(name)) in placements:
                raise InvalidRequest(f"the binding names tensor {quote(name)} twice")
            buffer = self.buffers.find(owner, bound.buffer)
            placements[position] = place(model.ports[position], buffer, bound.offset, model.device.name)
        return Binding(model, placements, self.bindings[owner])

    async def convert[Result](self, text_bytes: int, function: Callable[..., Result], *args: Any) -> Result:
        """Decode or encode that much JSON: here if it is quick, else away from the event loop."""
        return function(*args) if text_bytes <= QUICK_JSON_BYTES else await self.builder.planners.run(function, *args)

    async def _start_devices(self) -> None:
        names = list(self.settings.device)
        if "auto" in names:
            finder = Pool(1, self.settings)  # looking for GPUs starts their drivers
            try:
                names[names.index("auto") :] = [*await finder.run(find_devices), *names[names.index("auto") :]]
            finally:
                await finder.close()
        for name in dict.fromkeys(name for name in names if name != "auto"):
            self.devices[name] = Supervisor(name, self.settings, len(self.access.owners) > 1, self.buffers.lose)
        await asyncio.gather(*(device.start() for device in self.devices.values()))

    async def _expire_buffers(self) -> None:
        while True:
            await asyncio.sleep(EXPIRY_SECONDS)
            self.buffers.expire()
