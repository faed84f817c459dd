"""What /metrics tells. Every label comes from a fixed set: routes, codes, and the names of devices."""

import math
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import TYPE_CHECKING, Any

from prometheus_client import CollectorRegistry, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

if TYPE_CHECKING:
    from hipserve.api.service import Service

SECONDS = (0.0001, 0.00025, 0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 120)
# The name of each gauge, the field of `DeviceInfo` that it shows, and what that is.
DEVICE_GAUGES = (
    ("ready", "ready", "Whether the device serves."),
    ("memory_budget_bytes", "memory_budget_bytes", "Device memory that the service may use."),
    ("memory_used_bytes", "memory_used_bytes", "Device memory in buffers and running requests."),
    ("memory_idle_bytes", "memory_idle_bytes", "Device memory kept for reuse."),
    ("handles", "handles", "Streams."),
    ("handles_in_use", "handles_in_use", "Streams with work."),
    ("queue_length", "queued", "Operations that wait for a stream."),
    ("plans_loaded", "plans_loaded", "Plans on the device."),
    ("captures", "captures", "Captured graphs on the device."),
)


Labels = tuple[Any, ...]


class Counts(Counter[Labels]):
    """A counter. The library's own take locks, which cost a tenth of a small request; we have one thread."""

    def family(self, name: str, description: str, *labels: str) -> Metric:
        family = CounterMetricFamily(f"hipserve_{name}", description, labels=labels)
        for values, count in self.items():
            family.add_metric([*map(str, values)], count)
        return family


class Times(defaultdict[Labels, list[float]]):
    """A histogram: for each set of labels, the count in each bucket and then the sum."""

    def __init__(self) -> None:
        super().__init__(lambda: [0.0] * (len(SECONDS) + 2))

    def observe(self, seconds: float, *labels: str) -> None:
        tally = self[labels]
        tally[bisect_left(SECONDS, seconds)] += 1
        tally[-1] += seconds

    def family(self, name: str, description: str, *labels: str) -> Metric:
        family = HistogramMetricFamily(f"hipserve_{name}_seconds", description, labels=labels)
        for values, (*counts, total) in self.items():
            bounds = map(floatToGoString, (*SECONDS, math.inf))
            family.add_metric(values, list(zip(bounds, accumulate(counts), strict=True)), total)
        return family


class Metrics(Collector):
    def __init__(self, service: "Service") -> None:
        self._service = service
        self.requests, self.errors, self.plan_lookups = Counts(), Counts(), Counts()
        self.request_seconds, self.queue_seconds, self.run_seconds = Times(), Times(), Times()
        self.compile_seconds = Times()
        self.registry = CollectorRegistry()
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        yield self.requests.family("requests", "Requests, by HTTP status.", "method", "route", "status")
        yield self.errors.family("errors", "Failed requests, by the code of the error.", "route", "code")
        yield self.plan_lookups.family(
            "plan_lookups", "Plans asked for, by the cache that had them.", "device", "cache"
        )
        yield self.request_seconds.family("request", "Time to answer a request.", "route")
        yield self.queue_seconds.family("queue", "Time that a run waited for its turn.", "device")
        yield self.run_seconds.family("run", "Time that a run held a stream.", "device")
        yield self.compile_seconds.family("compile", "Time to compile a plan, or read it from disk.", "device", "cache")
        service = self._service
        devices = [device.describe() for device in service.devices.values()]
        for name, field, description in DEVICE_GAUGES:
            gauge = GaugeMetricFamily(f"hipserve_device_{name}", description, labels=["device"])
            for device in devices:
                gauge.add_metric([device.name], getattr(device, field))
            yield gauge
        restarts = CounterMetricFamily("hipserve_device_restarts", "Workers that died or hung.", labels=["device"])
        for device in devices:
            restarts.add_metric([device.name], device.restarts)
        yield restarts
        yield CounterMetricFamily("hipserve_kernels_compiled", "Kernels compiled.", service.builder.kernels_compiled)
        yield GaugeMetricFamily("hipserve_buffers", "Buffers of clients.", len(service.buffers))
        yield GaugeMetricFamily("hipserve_bindings", "Bindings of clients.", sum(map(len, service.bindings.values())))
