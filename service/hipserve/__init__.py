"""hipserve compiles hipDNN graphs and runs them on GPUs. Each name is imported when it is first used."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from hipserve.errors import (
    BufferLost,
    DeviceUnavailable,
    Forbidden,
    HipserveError,
    Internal,
    InvalidGraph,
    InvalidRequest,
    NotFound,
    OutOfMemory,
    Overloaded,
    TooLarge,
    Unauthorized,
    UnknownBuffer,
    UnknownDevice,
    UnknownEngine,
    UnknownPlan,
    UnsupportedGraph,
)

if TYPE_CHECKING:
    from hipserve.client import Binding, Buffer, Client, Plan, local
    from hipserve.graph import DataType, Graph, Tensor

__version__ = "0.1.0"
__all__ = [
    "Binding",
    "Buffer",
    "BufferLost",
    "Client",
    "DataType",
    "DeviceUnavailable",
    "Forbidden",
    "Graph",
    "HipserveError",
    "Internal",
    "InvalidGraph",
    "InvalidRequest",
    "NotFound",
    "OutOfMemory",
    "Overloaded",
    "Plan",
    "Tensor",
    "TooLarge",
    "Unauthorized",
    "UnknownBuffer",
    "UnknownDevice",
    "UnknownEngine",
    "UnknownPlan",
    "UnsupportedGraph",
    "local",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'hipserve' has no attribute {name!r}")
    return getattr(
        import_module("hipserve.graph" if name in ("DataType", "Graph", "Tensor") else "hipserve.client"), name
    )
