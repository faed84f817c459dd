"""The error table: one exception for each code that the service answers with."""

from typing import ClassVar


class HipserveError(Exception):
    """The message says what is wrong, where, and what would work."""

    code: ClassVar[str]
    status: ClassVar[int]
    by_code: ClassVar[dict[str, type["HipserveError"]]] = {}

    def __init_subclass__(cls, code: str, status: int) -> None:
        cls.code, cls.status = code, status
        cls.by_code[code] = cls


class InvalidGraph(HipserveError, code="invalid_graph", status=400):
    """The graph cannot be decoded, or contradicts itself."""


class InvalidRequest(HipserveError, code="invalid_request", status=400):
    """A tensor, knob or parameter is missing or wrong."""


class Unauthorized(HipserveError, code="unauthorized", status=401):
    """The token is missing or unknown."""


class Forbidden(HipserveError, code="forbidden", status=403):
    """The request names a foreign host or origin."""


class UnknownPlan(HipserveError, code="unknown_plan", status=404):
    """No plan or binding has this id; posting the graph again restores a plan."""


class UnknownEngine(HipserveError, code="unknown_engine", status=404):
    """No engine has this name or id."""


class UnknownBuffer(HipserveError, code="unknown_buffer", status=404):
    """The buffer was freed, has expired or has another owner."""


class UnknownDevice(HipserveError, code="unknown_device", status=404):
    """No device or target has this name."""


class NotFound(HipserveError, code="not_found", status=404):
    """No route has this path."""


class BufferLost(HipserveError, code="buffer_lost", status=410):
    """The buffer's device restarted."""


class TooLarge(HipserveError, code="too_large", status=413):
    """The input is past a limit."""


class UnsupportedGraph(HipserveError, code="unsupported_graph", status=422):
    """The graph is valid, but no engine takes it."""


class Internal(HipserveError, code="internal", status=500):
    """A bug in the service."""


class Overloaded(HipserveError, code="overloaded", status=503):
    """A queue is full. Nothing was written."""


class DeviceUnavailable(HipserveError, code="device_unavailable", status=503):
    """The device is down or restarting."""


class OutOfMemory(HipserveError, code="out_of_memory", status=507):
    """The device or the owner's quota has no room. Nothing was written."""
