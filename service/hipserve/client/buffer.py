"""Memory on the service's device, or shared with the service."""

import mmap
import os
import threading
import weakref
from collections import deque
from contextlib import suppress
from time import monotonic
from typing import Any

import httpx
import numpy as np

from hipserve.client.layout import Layout, as_array, raw_bytes
from hipserve.client.session import Session
from hipserve.errors import BufferLost, InvalidRequest, UnknownBuffer
from hipserve.protocol import BufferInfo

PIECE_BYTES = 1 << 30  # under the limit on a request


class Allocation:
    """A buffer of the service. It is freed when the last `Buffer` that shows it is gone."""

    def __init__(self, keeper: "Keeper", info: BufferInfo) -> None:
        self.session, self.info, self.target = keeper.session, info, f"/v2/buffers/{info.id}"
        self.finalizer = weakref.finalize(self, keeper.abandoned.append, self.target)
        self.renewed = monotonic()
        keeper.watch(self)
        self.mapping = None if info.path is None else _map(info.id, info.path)


def _map(id: str, path: str) -> memoryview:
    try:
        with open(path, "r+b", buffering=0) as file:
            if id not in os.readlink(f"/proc/self/fd/{file.fileno()}"):
                raise OSError(0, "it is another file")
            return memoryview(mmap.mmap(file.fileno(), 0))
    except OSError as error:
        raise InvalidRequest(
            f"cannot map the shared buffer at {path}: {error.strerror}; the client must run on the service's machine, "
            'as its user and in its PID namespace, or else use kind="device"'
        ) from None


class Keeper:
    """Renews a client's buffers while it lives, and frees those that it drops."""

    def __init__(self, session: Session) -> None:
        self.session = session
        self.abandoned: deque[str] = deque()  # a finalizer may run at any point, so it only leaves a note
        self._allocations: weakref.WeakSet[Allocation] = weakref.WeakSet()
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._thread = threading.Thread(target=self._keep, name="hipserve-keeper", daemon=True)

    def watch(self, allocation: Allocation) -> None:
        with self._lock:
            self._allocations.add(allocation)
            if self._thread.ident is None:
                self._thread.start()

    def sweep(self) -> None:
        with self._lock:
            while self.abandoned:
                self._tell("DELETE", self.abandoned.popleft())

    def close(self) -> None:
        self._closed.set()
        with self._lock:
            for allocation in list(self._allocations):
                allocation.finalizer()
        self.sweep()

    def _keep(self) -> None:
        while not self._closed.wait(0.25):
            self.sweep()
            self._renew()

    def _renew(self) -> None:
        with self._lock:
            allocations = [allocation for allocation in self._allocations if allocation.finalizer.alive]
        for allocation in allocations:
            due = (ttl := allocation.info.ttl_seconds) and monotonic() - allocation.renewed > ttl / 4
            if due and self._tell("GET", f"{allocation.target}?bytes=0"):
                allocation.renewed = monotonic()

    def _tell(self, method: str, target: str) -> bool:
        try:
            return self.session.transport.exchange(method, target).status < 500
        except httpx.TransportError:
            return False


class Buffer:
    """Bytes `offset` to `offset + nbytes` of a buffer of the service. With a `layout`, they are a tensor."""

    def __init__(self, allocation: Allocation, offset: int, nbytes: int, layout: Layout | None) -> None:
        self._allocation, self.offset, self.nbytes, self.layout = allocation, offset, nbytes, layout
        self.id, self.device, self.kind = allocation.info.id, allocation.info.device, allocation.info.kind

    def __repr__(self) -> str:
        return f"<Buffer of {self.layout or f'{self.nbytes} bytes'}, {self.kind} memory of {self.device}>"

    def __enter__(self) -> "Buffer":
        return self

    def __exit__(self, *_: object) -> None:
        self.free()

    def view(self, like: Any, offset: int = 0) -> "Buffer":
        """The same memory from `offset` bytes on, as a tensor laid out as `like`."""
        layout = Layout.of(like)
        if not 0 <= offset <= self.nbytes - layout.nbytes:
            raise InvalidRequest(f"{layout} does not fit at offset {offset} of a buffer of {self.nbytes} bytes")
        return Buffer(self._allocation, self.offset + offset, layout.nbytes, layout)

    def write(self, array: Any) -> None:
        """An array of the buffer's type and shape in any layout, or raw bytes."""
        if isinstance(array, bytes | bytearray | memoryview):
            data = memoryview(array).cast("B")
        else:
            data = self.layout.to_memory(array, self.read) if self.layout else raw_bytes(as_array(array))
        if len(data) > self.nbytes:
            raise InvalidRequest(f"{len(data)} bytes do not fit in a buffer of {self.nbytes}")
        allocation = self._allocation
        if allocation.mapping is not None:
            allocation.mapping[self.offset : self.offset + len(data)] = data
            return
        for start in range(0, len(data), PIECE_BYTES):
            target = f"{allocation.target}?offset={self.offset + start}"
            allocation.session.request("PUT", target, [data[start : start + PIECE_BYTES]], resend=False)

    def read(self) -> memoryview:
        """The raw bytes: a copy, or a view of a shared buffer."""
        allocation = self._allocation
        if allocation.mapping is not None:
            return allocation.mapping[self.offset : self.offset + self.nbytes]
        return allocation.session.request("GET", f"{allocation.target}?offset={self.offset}&bytes={self.nbytes}").body

    def numpy(self) -> np.ndarray:
        """The tensor: a copy, or a view of a shared buffer."""
        return self.layout.from_memory(self.read()) if self.layout else np.frombuffer(self.read(), np.uint8)

    def free(self) -> None:
        """Frees the whole buffer, for all its views. Arrays that view a shared one stay readable."""
        allocation = self._allocation
        allocation.mapping = None
        if allocation.finalizer.detach():
            with suppress(UnknownBuffer, BufferLost):
                allocation.session.request("DELETE", allocation.target)
