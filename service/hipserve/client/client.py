"""The entry point of the client."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

import httpx
import msgspec

from hipserve.client.buffer import Allocation, Buffer, Keeper
from hipserve.client.layout import Layout, as_array
from hipserve.client.model import Plan
from hipserve.client.pipeline import Pipeline
from hipserve.client.session import Session
from hipserve.graph import Graph
from hipserve.protocol import BufferInfo, BufferKind, BufferRequest, DeviceInfo, EngineAnswer, EngineInfo

GraphSource = Graph | bytes | str | os.PathLike[str]
TTL_SECONDS = 300.0


class Client:
    """Several threads may use one. Closing it frees its buffers."""

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        token: str | None = None,
        *,
        timeout: float | None = None,
        retry_seconds: float = 10,
        http: httpx.Client | None = None,
    ) -> None:
        """`token` is HIPSERVE_TOKEN by default. `timeout` bounds the service's silence, during a compile too."""
        self.url = url
        self.session = Session(url, token, timeout, retry_seconds, http)
        self.keeper, self.pipeline = Keeper(self.session), Pipeline()

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self.pipeline.close()
        self.keeper.close()
        self.session.transport.close()

    def build(
        self, graph: GraphSource, *, device: str | None = None, engine: str | None = None, knobs: Mapping[str, int] = {}
    ) -> Plan:
        """From a graph, its bytes in any encoding, its JSON text, or the path of a file."""
        return Plan(self, _serialized(graph), _query(device, engine, knobs), device)

    def query(
        self, graph: GraphSource, *, device: str | None = None, engine: str | None = None, knobs: Mapping[str, int] = {}
    ) -> list[EngineAnswer]:
        """Whether each engine can run the whole graph, and if not, why."""
        target = f"/v2/engines/query?{_query(device, engine, knobs)}"
        return self.session.post(target, _serialized(graph), list[EngineAnswer])

    def engines(self) -> list[EngineInfo]:
        return self.session.get("/v2/engines", list[EngineInfo])

    def devices(self) -> list[DeviceInfo]:
        return self.session.get("/v2/devices", list[DeviceInfo])

    def empty(
        self,
        like: Any = None,
        *,
        nbytes: int | None = None,
        kind: BufferKind = "device",
        device: str | None = None,
        ttl_seconds: float | None = TTL_SECONDS,
    ) -> Buffer:
        """Zeros, for a tensor laid out as `like`, or `nbytes` with no type. The client renews the time to live."""
        if (like is None) == (nbytes is None):
            raise TypeError("empty() takes either like or nbytes")
        layout = None if like is None else Layout.of(like.layout if isinstance(like, Buffer) else like)
        request = BufferRequest(layout.nbytes if layout else int(nbytes or 0), device, kind, ttl_seconds)
        self.keeper.sweep()  # so that the memory of dropped buffers can be had again
        info = self.session.post("/v2/buffers", msgspec.json.encode(request), BufferInfo, resend=False)
        return Buffer(Allocation(self.keeper, info), 0, info.bytes, layout)

    def upload(self, array: Any, like: Any = None, **options: Any) -> Buffer:
        """A buffer that holds the array, laid out as `like` or else row-major. The options are those of `empty`."""
        buffer = self.empty(as_array(array) if like is None else like, **options)
        buffer.write(array)
        return buffer


def _serialized(graph: GraphSource) -> bytes:
    if isinstance(graph, Graph):
        return graph.serialize()
    if isinstance(graph, str) and graph.lstrip("\ufeff \t\r\n").startswith("{") and graph.rstrip().endswith("}"):
        return graph.encode()
    if isinstance(graph, str | os.PathLike):
        return Path(graph).read_bytes()
    if not isinstance(graph, bytes | bytearray | memoryview):
        raise TypeError(f"a graph is a Graph, its bytes, its JSON text or a path, not {type(graph).__name__}")
    return bytes(graph)


def _query(device: str | None, engine: str | None, knobs: Mapping[str, int]) -> str:
    given = {name: value for name, value in (("device", device), ("engine", engine)) if value is not None}
    switches = {f"knob.{name}": int(value) if isinstance(value, bool) else value for name, value in knobs.items()}
    return urlencode(given | switches)
