"""What /metrics tells. Every label comes from a fixed set: routes, codes, and the names of devices."""

from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, disable_created_metrics
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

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


class Metrics(Collector):
    def __init__(self, service: "Service") -> None:
        disable_created_metrics()
        self._service = service
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(self)

        def histogram(name: str, description: str, *labels: str) -> Histogram:
            return Histogram(f"hipserve_{name}_seconds", description, labels, registry=registry, buckets=SECONDS)

        def counter(name: str, description: str, *labels: str) -> Counter:
            return Counter(f"hipserve_{name}", description, labels, registry=registry)

        self.errors = counter("errors", "Failed requests, by the code of the error.", "route", "code")
        self.plan_lookups = counter("plan_lookups", "Plans asked for, by the cache that had them.", "device", "cache")
        self.compile_seconds = histogram("compile", "Time to compile a plan, or read it from disk.", "device", "cache")
        # Looking up labels costs more than counting.
        self._requests = cache(counter("requests", "Requests, by HTTP status.", "method", "route", "status").labels)
        self._request_seconds = cache(histogram("request", "Time to answer a request.", "route").labels)
        self._queue_seconds = cache(histogram("queue", "Time that a run waited for its turn.", "device").labels)
        self._run_seconds = cache(histogram("run", "Time that a run held a stream.", "device").labels)

    def observe_request(self, method: str, route: str, status: int, seconds: float) -> None:
        self._requests(method, route, status).inc()
        self._request_seconds(route).observe(seconds)

    def observe_run(self, device: str, waited: float, ran: float) -> None:
        self._queue_seconds(device).observe(waited)
        self._run_seconds(device).observe(ran)

    def collect(self) -> Iterator[Metric]:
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
