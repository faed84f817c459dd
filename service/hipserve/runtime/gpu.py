"""What the HIP and CUDA runtimes share. The two drivers agree on their error numbers and their flags."""

import ctypes
import struct
import threading
from abc import abstractmethod
from collections.abc import Callable, Sequence
from contextlib import suppress
from itertools import accumulate
from typing import Any

from hipserve.errors import Internal, OutOfMemory
from hipserve.runtime.device import Capture, Device, DeviceFault, Stream
from hipserve.target import Binary

OUT_OF_MEMORY = 2
# After these the context is unusable: no device, ECC and link errors, bad accesses and instructions, timeouts, asserts.
STICKY = {4, 46, 100, 214, 220, 226, 700, 702, 709, 710, 714, 715, 716, 717, 718, 719, 721, 999}

PORTABLE_AND_MAPPED = 1 | 2
NON_BLOCKING = 1
FORMATS = {"i32": "i", "u32": "I", "i64": "q", "u64": "Q"}

_current = threading.local()  # both drivers keep a current device for each thread


def pack(binary: Binary, args: Sequence[int]) -> tuple[ctypes.Array, list[int]]:
    """A kernel's parameters as a C struct, and the offset of each."""
    formats = ["Q" if kind[0] == "*" else FORMATS[kind] for kind in binary.signature] + ["Q"] * binary.null_pointers
    packed = struct.pack("".join(formats), *args, *[0] * binary.null_pointers)
    offsets = [struct.calcsize(head) - struct.calcsize(head[-1]) for head in accumulate(formats)]
    return ctypes.create_string_buffer(packed, len(packed)), offsets


class GpuDevice(Device):
    def __init__(self, name: str) -> None:
        self.name = name
        # Calls that wait for the whole device would break a capture that another thread has open.
        self._whole_device = threading.RLock()

    @abstractmethod
    def _select(self) -> None:
        """Make this the calling thread's device."""

    @abstractmethod
    def _begin_capture(self, stream: Stream) -> None: ...

    @abstractmethod
    def _end_capture(self, stream: Stream) -> Capture: ...

    def _check(self, function: Callable[..., tuple], *args: Any) -> Any:
        """Call the driver. Gives its result, or a tuple where there are none or several."""
        result = function(*args)
        if result[0]:
            raise self._translate(result[0], function.__name__)
        return result[1] if len(result) == 2 else result[1:]

    def _call(self, function: Callable[..., tuple], *args: Any) -> Any:
        if getattr(_current, "device", None) is not self:
            self._select()
            _current.device = self
        return self._check(function, *args)

    def _call_alone(self, function: Callable[..., tuple], *args: Any) -> Any:
        with self._whole_device:
            return self._call(function, *args)

    def _translate(self, status: Any, function: str) -> Exception:
        message = f"{function} failed on {self.name} with {status.name}"
        if status == OUT_OF_MEMORY:
            return OutOfMemory(f"{message}; free buffers or send less at once")
        return DeviceFault(message) if status in STICKY else Internal(message)

    def capture(self, stream: Stream, enqueue: Callable[[], None]) -> Capture:
        with self._whole_device:
            self._begin_capture(stream)
            try:
                enqueue()
            except BaseException:
                with suppress(Internal):  # ending a broken capture fails too, but frees the stream
                    self.destroy_capture(self._end_capture(stream))
                raise
            return self._end_capture(stream)
