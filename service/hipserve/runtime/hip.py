"""AMD GPUs, through hip-python."""

import ctypes
from collections.abc import Sequence

from rocm.bindings import hip

from hipserve.errors import DeviceUnavailable
from hipserve.runtime.device import Capture, Command, Event, Kernel, Memory, Stream
from hipserve.runtime.gpu import NON_BLOCKING, PORTABLE_AND_MAPPED, GpuDevice, pack
from hipserve.target import Binary, Target

BUFFER_POINTER, BUFFER_SIZE, END = 1, 2, 3  # HIP_LAUNCH_PARAM_*


def count_devices() -> int:
    status, count = hip.hipGetDeviceCount()
    if status or not count:
        raise DeviceUnavailable(f"HIP finds no GPU ({status.name})")
    return count


def versions() -> tuple[tuple[int, int], tuple[int, int]]:
    """Major and minor: of the library, and of the one that the bindings were made for."""
    _, number = hip.hipRuntimeGetVersion()
    return divmod(number // 100_000, 100), (hip.HIP_VERSION_MAJOR, hip.HIP_VERSION_MINOR)


class HipDevice(GpuDevice):
    def __init__(self, index: int) -> None:
        super().__init__(f"hip:{index}")
        self._index = index
        properties = self._call(hip.hipGetDeviceProperties, index)
        self.product = properties.name
        self.target = Target.named(properties.gcnArchName.partition(":")[0])  # "gfx942:sramecc+:xnack-"

    def _select(self) -> None:
        self._check(hip.hipSetDevice, self._index)

    def memory(self) -> Memory:
        return Memory(*self._call(hip.hipMemGetInfo))

    def allocate(self, nbytes: int) -> int:
        return int(self._call_alone(hip.hipMalloc, max(nbytes, 1)))

    def free(self, address: int) -> None:
        self._call_alone(hip.hipFree, address)

    def pin(self, address: int, nbytes: int) -> int:
        self._call_alone(hip.hipHostRegister, address, nbytes, PORTABLE_AND_MAPPED)
        return int(self._call(hip.hipHostGetDevicePointer, address, 0))

    def unpin(self, address: int) -> None:
        self._call_alone(hip.hipHostUnregister, address)

    def create_stream(self) -> Stream:
        return Stream(int(self._call(hip.hipStreamCreateWithFlags, NON_BLOCKING)))

    def destroy_stream(self, stream: Stream) -> None:
        self._call(hip.hipStreamDestroy, stream)

    def synchronize(self, stream: Stream) -> None:
        self._call(hip.hipStreamSynchronize, stream)

    def copy(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        self._call(hip.hipMemcpyAsync, destination, source, nbytes, hip.hipMemcpyKind.hipMemcpyDefault, stream)

    def fill(self, address: int, byte: int, nbytes: int, stream: Stream) -> None:
        self._call(hip.hipMemsetAsync, address, byte, nbytes, stream)

    def load(self, binary: Binary) -> Kernel:
        module = self._call_alone(hip.hipModuleLoadData, binary.image)
        return Kernel(binary, self._call_alone(hip.hipModuleGetFunction, module, binary.name.encode()), module)

    def unload(self, kernel: Kernel) -> None:
        self._call_alone(hip.hipModuleUnload, kernel.module)

    def prepare(self, kernel: Kernel, grid: tuple[int, int, int], args: Sequence[int]) -> Command:
        packed, _ = pack(kernel.binary, args)
        size = ctypes.c_size_t(len(packed))
        extra = (ctypes.c_void_p * 5)(
            BUFFER_POINTER, ctypes.addressof(packed), BUFFER_SIZE, ctypes.addressof(size), END
        )
        shape = (kernel.function, *grid, kernel.binary.block, 1, 1, kernel.binary.shared_bytes)

        def launch(stream: Stream, _alive: object = (packed, size)) -> None:
            self._call(hip.hipModuleLaunchKernel, *shape, stream, None, ctypes.addressof(extra))

        return launch

    def create_event(self) -> Event:
        return Event(int(self._call(hip.hipEventCreate)))

    def destroy_event(self, event: Event) -> None:
        self._call(hip.hipEventDestroy, event)

    def record(self, event: Event, stream: Stream) -> None:
        self._call(hip.hipEventRecord, event, stream)

    def wait(self, event: Event) -> None:
        self._call(hip.hipEventSynchronize, event)

    def elapsed(self, start: Event, end: Event) -> float:
        self.wait(end)
        return self._call(hip.hipEventElapsedTime, start, end) / 1000

    def _begin_capture(self, stream: Stream) -> None:
        self._call(hip.hipStreamBeginCapture, stream, hip.hipStreamCaptureMode.hipStreamCaptureModeThreadLocal)

    def _end_capture(self, stream: Stream) -> Capture:
        graph = self._call(hip.hipStreamEndCapture, stream)
        try:
            return Capture(int(self._call(hip.hipGraphInstantiateWithFlags, graph, 0)))
        finally:
            self._call(hip.hipGraphDestroy, graph)

    def replay(self, capture: Capture, stream: Stream) -> None:
        self._call(hip.hipGraphLaunch, capture, stream)

    def destroy_capture(self, capture: Capture) -> None:
        self._call_alone(hip.hipGraphExecDestroy, capture)


open_device = HipDevice
