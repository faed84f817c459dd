"""One way to run a plan, worked out once: where each port lies, and the copies before and after the kernels."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from hipserve.runtime import Handle
from hipserve.worker.executor import LoadedPlan
from hipserve.worker.memory import Resident
from hipserve.worker.messages import WIRE, Layout, aligned


class Copy(NamedTuple):
    address: int  # in a buffer
    scratch: int
    nbytes: int


class Program:
    """A run's scratch holds the workspace, then the ports that cannot stay where the request has them."""

    def __init__(self, loaded: LoadedPlan, layout: Layout, buffers: Mapping[int, Resident]) -> None:
        self.loaded, self.device = loaded, loaded.executor.device
        self.sent_bytes, self.input_bytes, self.wire_bytes = layout.sent_bytes, layout.input_bytes, layout.wire_bytes
        self.scratch_bytes = aligned(loaded.plan.workspace_bytes)
        self._open: list[tuple[bool, int]] = []  # whether it is in the wire or in the scratch, and its offset
        self._copies_in: list[Copy] = []
        self._copies_out: list[Copy] = []
        self._relayouts_in: list[tuple[int, int]] = []  # a port, and its offset in the wire
        self._relayouts_out: list[tuple[int, int]] = []
        bound: dict[int, int] = {}
        for position, (port, place) in enumerate(zip(loaded.ports, layout.places, strict=True)):
            is_input = position < len(loaded.plan.inputs)
            if place is None:
                self._reserve(port.nbytes)
            elif place.buffer == WIRE and port.relayout is None:
                self._open.append((True, place.offset))
            elif place.buffer == WIRE:
                self._reserve(port.nbytes)
                (self._relayouts_in if is_input else self._relayouts_out).append((position, place.offset))
            else:
                buffer = buffers[place.buffer]
                # A kernel may read an element many times, and each would cross the bus.
                far = buffer.shared and self.device.target.backend != "cpu"
                if not far and position not in layout.copied:
                    bound[position] = buffer.address + place.offset
                    continue
                copy = Copy(buffer.address + place.offset, self._reserve(port.nbytes), port.nbytes)
                has_gaps = port.ragged or 8 * port.nbytes != math.prod(port.dims) * port.data_type.bits
                if is_input or has_gaps:
                    self._copies_in.append(copy)
                if not is_input:
                    self._copies_out.append(copy)
        self._relayouts_in.sort(key=lambda relayout: loaded.ports[relayout[0]].ragged)
        self._binding = loaded.bind(bound)

    def _reserve(self, nbytes: int) -> int:
        offset = self.scratch_bytes
        self.scratch_bytes += aligned(nbytes)
        self._open.append((False, offset))
        return offset

    def enqueue(self, handle: Handle, scratch: int, wire: int) -> None:
        binding, copy, stream = self._binding, self.device.copy, handle.stream
        addresses = tuple([(wire if in_wire else scratch) + offset for in_wire, offset in self._open])
        for address, offset, nbytes in self._copies_in:
            copy(scratch + offset, address, nbytes, stream)
        for position, offset in self._relayouts_in:
            binding.relayout(handle, position, wire + offset, addresses)
        binding.enqueue(handle, scratch if self.loaded.plan.workspace_bytes else 0, addresses)
        for position, offset in self._relayouts_out:
            binding.relayout(handle, position, wire + offset, addresses)
        for address, offset, nbytes in self._copies_out:
            copy(address, scratch + offset, nbytes, stream)
