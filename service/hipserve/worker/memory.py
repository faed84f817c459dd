"""A worker's memory: the buffers of clients, and scratch for runs, under one budget."""

import mmap
import os
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import NamedTuple

import numpy as np

from hipserve.errors import OutOfMemory
from hipserve.runtime import Block, BufferPool, Device, Handle
from hipserve.worker import memfd
from hipserve.worker.messages import Allocate


def address_of(mapping: mmap.mmap) -> int:
    return np.frombuffer(mapping, np.uint8).ctypes.data


class OwnedPool(BufferPool):
    """Knows whose bytes each block holds, so that only a change of owner pays for a fill."""

    def __init__(self, device: Device, budget: int) -> None:
        super().__init__(device, budget)
        self.owners: dict[int, str] = {}

    def _grow(self, size: int) -> int:
        address = super()._grow(size)
        if len(self.owners) > 4096:  # most are long freed, and forgetting one costs only a fill
            self.owners.clear()
        self.owners.pop(address, None)
        return address


class Resident(NamedTuple):
    address: int
    shared: bool
    release: Callable[[], None]


class Memory:
    def __init__(self, device: Device, budget: int, relieve: Callable[[], None]) -> None:
        """`relieve` gives up whatever else holds device memory and can be had again."""
        self.device, self.pool, self._relieve = device, OwnedPool(device, budget), relieve
        self.buffers: dict[int, Resident] = {}
        self._turn = threading.Lock()  # kept while waiting, so that later loans cannot starve an earlier one
        self._lock = threading.Lock()
        self._returned = threading.Condition(self._lock)
        self._borrowed = 0

    def allocate(self, request: Allocate, handle: Handle) -> str | None:
        if request.shared_name:
            return self._share(request, request.shared_name)
        block = self.borrow(request.nbytes, request.owner, handle, request.zeroed)
        self._end_loan()
        self.buffers[request.buffer] = Resident(block.address, False, lambda: self.pool.release(block))
        return None

    def free(self, buffer: int) -> None:
        self.buffers.pop(buffer).release()

    def borrow(self, nbytes: int, owner: str, handle: Handle, zeroed: bool = False) -> Block:
        """The block holds nothing of another owner's. Where only other runs stand in the way, wait for them."""
        with self._turn, self._lock:
            block = self._take(nbytes)
            self._borrowed += 1
            foreign = self.pool.owners.get(block.address) != owner
            self.pool.owners[block.address] = owner
        if foreign or zeroed:
            self.device.fill(block.address, 0, block.nbytes, handle.stream)
        return block

    def give_back(self, block: Block) -> None:
        self.pool.release(block)
        self._end_loan()

    def _end_loan(self) -> None:
        with self._lock:
            self._borrowed -= 1
            self._returned.notify_all()

    def _take(self, nbytes: int) -> Block:
        while True:
            try:
                return self.pool.allocate(nbytes)
            except OutOfMemory:
                if nbytes > self.pool.budget:
                    raise
                if not self._borrowed:
                    self._relieve()
                    return self.pool.allocate(nbytes)
                self._returned.wait()

    def _share(self, request: Allocate, name: str) -> str:
        size = -(-request.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
        with ExitStack() as undo:
            try:
                descriptor = memfd.create(name, size)
                undo.callback(os.close, descriptor)
                mapping = undo.enter_context(mmap.mmap(descriptor, size))
            except OSError as error:
                raise OutOfMemory(f"cannot reserve {size} bytes of shared memory: {error.strerror}") from None
            address = address_of(mapping)
            self.device.pin(address, size)
            undo.callback(self.device.unpin, address)
            self.buffers[request.buffer] = Resident(address, True, undo.pop_all().close)
        return f"/proc/{os.getpid()}/fd/{descriptor}"
