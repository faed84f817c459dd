"""Device memory, reused under one budget."""

import math
import threading
import time
from collections import defaultdict
from typing import NamedTuple

from hipserve.errors import OutOfMemory
from hipserve.runtime.device import ALIGNMENT, Device

LARGEST_STEP = 32 << 20


class Block(NamedTuple):
    address: int
    nbytes: int  # its size class: at least what was asked for


def size_class(nbytes: int) -> int:
    """Eight sizes to each doubling, so a block wastes at most an eighth."""
    step = min(max(1 << nbytes.bit_length() >> 4, ALIGNMENT), LARGEST_STEP)
    return max(-(-nbytes // step), 1) * step


class BufferPool:
    """Safe for threads. A block holds its last user's bytes: fill it before a client can read it."""

    def __init__(self, device: Device, budget: int) -> None:
        self.device, self.budget = device, budget
        self.used_bytes = self.idle_bytes = 0
        self._idle: defaultdict[int, list[tuple[float, int]]] = defaultdict(list)  # size: [(since, address)]
        self._lock = threading.RLock()

    def allocate(self, nbytes: int) -> Block:
        """The block released last is taken first, so a repeated request gets the addresses that its capture holds."""
        size = size_class(nbytes)
        with self._lock:
            if idle := self._idle.get(size):
                address = idle.pop()[1]
                self.idle_bytes -= size
            else:
                address = self._grow(size)
            self.used_bytes += size
        return Block(address, size)

    def release(self, block: Block) -> None:
        """No unfinished work may use the block."""
        with self._lock:
            self._idle[block.nbytes].append((time.monotonic(), block.address))
            self.used_bytes -= block.nbytes
            self.idle_bytes += block.nbytes

    def trim(self, idle_seconds: float = 0, enough: float = math.inf) -> None:
        """Give back to the device the blocks that have been idle that long, oldest first, up to `enough` bytes."""
        with self._lock:
            latest = time.monotonic() - idle_seconds
            for since, size in sorted((since, size) for size, idle in self._idle.items() for since, _ in idle):
                if since > latest or enough <= 0:
                    break
                self.device.free(self._idle[size].pop(0)[1])
                self.idle_bytes -= size
                enough -= size

    def _grow(self, size: int) -> int:
        if self.used_bytes + size > self.budget:
            raise OutOfMemory(
                f"{self.device.name} has no room for {size} bytes: {self.used_bytes} of its budget of {self.budget} "
                "are in use; free buffers or send less at once"
            )
        if (excess := self.used_bytes + self.idle_bytes + size - self.budget) > 0:
            self.trim(enough=excess)
        try:
            return self.device.allocate(size)
        except OutOfMemory:  # other processes share the device
            self.trim()
            return self.device.allocate(size)
