"""The contract that every device keeps."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, NewType

from hipserve.target import Binary, Target

ALIGNMENT = 256  # of every allocation

Stream = NewType("Stream", int)
Event = NewType("Event", int)
Capture = NewType("Capture", int)
Command = Callable[[Stream], None]


class DeviceFault(Exception):
    """A kernel crashed or the device is gone. Every later call may fail too, so the process should exit."""


class Memory(NamedTuple):
    free: int
    total: int


@dataclass(frozen=True, eq=False)
class Kernel:
    """A binary on a device."""

    binary: Binary
    function: Any
    module: Any = None


class Device(ABC):
    """Memory, streams and kernels, by plain addresses.

    Any thread may call any method, but a stream is used by one thread at a time. Work on a stream runs in order; it
    may be done before the call returns or long after, so its failure comes from that call or from `synchronize`.
    Failures are `OutOfMemory`, `DeviceFault`, `InvalidRequest` for a bad index that a CPU kernel met, else `Internal`.
    """

    name: str  # "hip:0"
    product: str  # "AMD Instinct MI300X"
    target: Target

    @abstractmethod
    def memory(self) -> Memory: ...

    @abstractmethod
    def allocate(self, nbytes: int) -> int:
        """The address of at least one byte, holding anything. Slow: a `BufferPool` reuses allocations."""

    @abstractmethod
    def free(self, address: int) -> None:
        """No unfinished work may use the allocation."""

    @abstractmethod
    def pin(self, address: int, nbytes: int) -> int:
        """Lock whole pages of host memory, so that copies overlap other work. Returns their address for kernels."""

    @abstractmethod
    def unpin(self, address: int) -> None:
        """Takes the host address. Call it before unmapping the memory."""

    @abstractmethod
    def create_stream(self) -> Stream: ...

    @abstractmethod
    def destroy_stream(self, stream: Stream) -> None: ...

    @abstractmethod
    def synchronize(self, stream: Stream) -> None:
        """Wait for the stream's work, with the GIL released."""

    @abstractmethod
    def copy(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        """Each side lies within one allocation, one pinned range or plain host memory. They do not overlap."""

    @abstractmethod
    def fill(self, address: int, byte: int, nbytes: int, stream: Stream) -> None:
        """Set memory that came from `allocate`."""

    @abstractmethod
    def load(self, binary: Binary) -> Kernel: ...

    @abstractmethod
    def unload(self, kernel: Kernel) -> None:
        """No unfinished work and no capture may use the kernel."""

    @abstractmethod
    def prepare(self, kernel: Kernel, grid: tuple[int, int, int], args: Sequence[int]) -> Command:
        """Pack a launch once. Calling the result enqueues it. `grid` counts blocks."""

    @abstractmethod
    def create_event(self) -> Event: ...

    @abstractmethod
    def destroy_event(self, event: Event) -> None: ...

    @abstractmethod
    def record(self, event: Event, stream: Stream) -> None:
        """Mark the stream's work so far."""

    @abstractmethod
    def wait(self, event: Event) -> None:
        """Wait for the marked work, with the GIL released."""

    @abstractmethod
    def elapsed(self, start: Event, end: Event) -> float:
        """Wait for `end`, and give the seconds between the two marks."""

    @abstractmethod
    def capture(self, stream: Stream, enqueue: Callable[[], None]) -> Capture:
        """Keep, and do not run, the launches, copies and fills that `enqueue` puts on the stream."""

    @abstractmethod
    def replay(self, capture: Capture, stream: Stream) -> None: ...

    @abstractmethod
    def destroy_capture(self, capture: Capture) -> None:
        """No replay of it may be unfinished."""
