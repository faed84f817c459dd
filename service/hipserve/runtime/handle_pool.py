"""Streams that requests borrow."""

import mmap
import queue
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

from hipserve.runtime.device import Device

STATUS_WORDS = 1 << 18


class Handle:
    """A stream, and the words in which its kernels report a bad index. One thread uses it at a time.

    The words are pinned host memory, so a run that goes well pays for no copy and no fill.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.stream = device.create_stream()
        self.status = np.frombuffer(mmap.mmap(-1, 4 * STATUS_WORDS), np.int32)
        self.status_address = device.pin(self.status.ctypes.data, self.status.nbytes)

    def synchronize(self) -> None:
        self.device.synchronize(self.stream)

    def close(self) -> None:
        self.device.destroy_stream(self.stream)
        self.device.unpin(self.status.ctypes.data)


class HandlePool:
    """The handle released last is taken first, so a lone client keeps meeting its captures."""

    def __init__(self, device: Device, size: int) -> None:
        self.handles = [Handle(device) for _ in range(size)]
        self._idle: queue.LifoQueue[Handle] = queue.LifoQueue()
        for handle in self.handles:
            self.release(handle)

    def acquire(self) -> Handle:
        """Waits until one is idle."""
        return self._idle.get()

    def release(self, handle: Handle) -> None:
        self._idle.put(handle)

    @contextmanager
    def borrow(self) -> Iterator[Handle]:
        handle = self.acquire()
        try:
            yield handle
        finally:
            self.release(handle)

    def close(self) -> None:
        for handle in self.handles:
            handle.close()
