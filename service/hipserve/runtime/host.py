"""What the two devices on host memory share. Their work is done before the call that enqueues it returns."""

import ctypes
import itertools
import mmap
import platform
import re
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from hipserve.errors import OutOfMemory
from hipserve.runtime.device import Capture, Command, Device, Event, Kernel, Memory, Stream
from hipserve.target import Target

Work = Callable[[], object]
CGROUP_LIMIT = Path("/sys/fs/cgroup/memory.max")


class HostDevice(Device):
    def __init__(self, name: str) -> None:
        self.name, self.product, self.target = name, platform.machine(), Target.named(name)
        self.ranges: dict[int, int] = {}  # the size at each address that is allocated or pinned
        self._mappings: dict[int, np.ndarray] = {}
        self._ids = itertools.count(1)
        self._times: dict[Event, float] = {}
        self._capturing: dict[Stream, list[Work]] = {}
        self._captures: dict[Capture, list[Work]] = {}

    @abstractmethod
    def _run(self, kernel: Kernel, grid: tuple[int, int, int], args: Sequence[int]) -> None: ...

    def _submit(self, work: Work, stream: Stream) -> None:
        if stream in self._capturing:
            self._capturing[stream].append(work)
        else:
            work()

    def memory(self) -> Memory:
        kib = dict(re.findall(r"(\w+): +(\d+)", Path("/proc/meminfo").read_text()))
        free, total = int(kib["MemAvailable"]) * 1024, int(kib["MemTotal"]) * 1024
        if CGROUP_LIMIT.exists() and (limit := CGROUP_LIMIT.read_text().strip()) != "max":
            total = min(total, int(limit))
        return Memory(min(free, total), total)

    def allocate(self, nbytes: int) -> int:
        # A mapping, unlike malloc, goes back to the system when it is freed. Its spare byte keeps neighbours apart.
        try:
            mapping = mmap.mmap(-1, nbytes + 1, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise OutOfMemory(f"{self.name} has no room for {nbytes} bytes; free buffers or send less") from error
        memory = np.frombuffer(mapping, np.uint8)
        self._mappings[memory.ctypes.data] = memory
        return self.pin(memory.ctypes.data, max(nbytes, 1))

    def free(self, address: int) -> None:
        self.unpin(address)
        del self._mappings[address]

    def pin(self, address: int, nbytes: int) -> int:
        self.ranges[address] = nbytes
        return address

    def unpin(self, address: int) -> None:
        del self.ranges[address]

    def create_stream(self) -> Stream:
        return Stream(next(self._ids))

    def destroy_stream(self, stream: Stream) -> None:
        pass

    def synchronize(self, stream: Stream) -> None:
        pass

    def copy(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        self._submit(partial(ctypes.memmove, destination, source, nbytes), stream)

    def fill(self, address: int, byte: int, nbytes: int, stream: Stream) -> None:
        self._submit(partial(ctypes.memset, address, byte, nbytes), stream)

    def unload(self, kernel: Kernel) -> None:
        pass

    def prepare(self, kernel: Kernel, grid: tuple[int, int, int], args: Sequence[int]) -> Command:
        return partial(self._submit, partial(self._run, kernel, grid, tuple(args)))

    def create_event(self) -> Event:
        return Event(next(self._ids))

    def destroy_event(self, event: Event) -> None:
        self._times.pop(event, None)

    def record(self, event: Event, stream: Stream) -> None:
        self._times[event] = time.perf_counter()

    def wait(self, event: Event) -> None:
        pass

    def elapsed(self, start: Event, end: Event) -> float:
        return self._times[end] - self._times[start]

    def capture(self, stream: Stream, enqueue: Callable[[], None]) -> Capture:
        self._capturing[stream] = []
        try:
            enqueue()
        finally:
            work = self._capturing.pop(stream)
        capture = Capture(next(self._ids))
        self._captures[capture] = work
        return capture

    def replay(self, capture: Capture, stream: Stream) -> None:
        for work in self._captures[capture]:
            work()

    def destroy_capture(self, capture: Capture) -> None:
        del self._captures[capture]
