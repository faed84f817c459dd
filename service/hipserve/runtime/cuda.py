"""NVIDIA GPUs, through the driver API of cuda-bindings."""

import ctypes
from collections.abc import Sequence

from cuda.bindings import driver as cuda

from hipserve.errors import DeviceUnavailable
from hipserve.runtime.device import Capture, Command, Event, Kernel, Memory, Stream
from hipserve.runtime.gpu import NON_BLOCKING, PORTABLE_AND_MAPPED, GpuDevice, pack
from hipserve.target import Binary, Target

MAJOR = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR
MINOR = cuda.CUdevice_attribute.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR
SHARED_LIMIT = cuda.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
EARLY_START = cuda.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION


def count_devices() -> int:
    (status,) = cuda.cuInit(0)
    count = 0
    if not status:
        status, count = cuda.cuDeviceGetCount()
    if status or not count:
        raise DeviceUnavailable(f"CUDA finds no GPU ({status.name})")
    return count


def versions() -> tuple[tuple[int, int], tuple[int, int]]:
    """Major and minor: of the driver, and of the one that the bindings were made for."""
    _, number = cuda.cuDriverGetVersion()
    return divmod(number // 10, 100), divmod(cuda.CUDA_VERSION // 10, 100)


def _configure(binary: Binary, grid: tuple[int, int, int], stream: Stream) -> cuda.CUlaunchConfig:
    config = cuda.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = grid
    config.blockDimX, config.blockDimY, config.blockDimZ = binary.block, 1, 1
    config.sharedMemBytes, config.hStream = binary.shared_bytes, stream
    if binary.starts_early:
        attribute = cuda.CUlaunchAttribute()
        attribute.id, attribute.value.programmaticStreamSerializationAllowed = EARLY_START, 1
        config.attrs, config.numAttrs = [attribute], 1
    return config


class CudaDevice(GpuDevice):
    def __init__(self, index: int) -> None:
        super().__init__(f"cuda:{index}")
        device = self._check(cuda.cuDeviceGet, index)
        self.product = self._check(cuda.cuDeviceGetName, 256, device).partition(b"\0")[0].decode()
        major, minor = (self._check(cuda.cuDeviceGetAttribute, part, device) for part in (MAJOR, MINOR))
        self.target = Target.named(f"sm_{major}{minor}")
        self._context = self._check(cuda.cuDevicePrimaryCtxRetain, device)

    def _select(self) -> None:
        self._check(cuda.cuCtxSetCurrent, self._context)

    def memory(self) -> Memory:
        return Memory(*self._call(cuda.cuMemGetInfo))

    def allocate(self, nbytes: int) -> int:
        return int(self._call_alone(cuda.cuMemAlloc, max(nbytes, 1)))

    def free(self, address: int) -> None:
        self._call_alone(cuda.cuMemFree, address)

    def pin(self, address: int, nbytes: int) -> int:
        self._call_alone(cuda.cuMemHostRegister, address, nbytes, PORTABLE_AND_MAPPED)
        return int(self._call(cuda.cuMemHostGetDevicePointer, address, 0))

    def unpin(self, address: int) -> None:
        self._call_alone(cuda.cuMemHostUnregister, address)

    def create_stream(self) -> Stream:
        return Stream(int(self._call(cuda.cuStreamCreate, NON_BLOCKING)))

    def destroy_stream(self, stream: Stream) -> None:
        self._call(cuda.cuStreamDestroy, stream)

    def synchronize(self, stream: Stream) -> None:
        self._call(cuda.cuStreamSynchronize, stream)

    def copy(self, destination: int, source: int, nbytes: int, stream: Stream) -> None:
        self._call(cuda.cuMemcpyAsync, destination, source, nbytes, stream)

    def fill(self, address: int, byte: int, nbytes: int, stream: Stream) -> None:
        self._call(cuda.cuMemsetD8Async, address, byte, nbytes, stream)

    def load(self, binary: Binary) -> Kernel:
        module = self._call_alone(cuda.cuModuleLoadData, binary.image)
        function = self._call_alone(cuda.cuModuleGetFunction, module, binary.name.encode())
        self._call(cuda.cuFuncSetAttribute, function, SHARED_LIMIT, binary.shared_bytes)  # else it is 48 KiB
        return Kernel(binary, function, module)

    def unload(self, kernel: Kernel) -> None:
        self._call_alone(cuda.cuModuleUnload, kernel.module)

    def prepare(self, kernel: Kernel, grid: tuple[int, int, int], args: Sequence[int]) -> Command:
        packed, offsets = pack(kernel.binary, args)
        parameters = (ctypes.c_void_p * len(offsets))(*[ctypes.addressof(packed) + offset for offset in offsets])

        def launch(stream: Stream, _alive: object = packed) -> None:
            config = _configure(kernel.binary, grid, stream)
            self._call(cuda.cuLaunchKernelEx, config, kernel.function, ctypes.addressof(parameters), 0)

        return launch

    def create_event(self) -> Event:
        return Event(int(self._call(cuda.cuEventCreate, 0)))

    def destroy_event(self, event: Event) -> None:
        self._call(cuda.cuEventDestroy, event)

    def record(self, event: Event, stream: Stream) -> None:
        self._call(cuda.cuEventRecord, event, stream)

    def wait(self, event: Event) -> None:
        self._call(cuda.cuEventSynchronize, event)

    def elapsed(self, start: Event, end: Event) -> float:
        self.wait(end)
        return self._call(cuda.cuEventElapsedTime, start, end) / 1000

    def _begin_capture(self, stream: Stream) -> None:
        self._call(cuda.cuStreamBeginCapture, stream, cuda.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)

    def _end_capture(self, stream: Stream) -> Capture:
        graph = self._call(cuda.cuStreamEndCapture, stream)
        try:
            return Capture(int(self._call(cuda.cuGraphInstantiate, graph, 0)))
        finally:
            self._call(cuda.cuGraphDestroy, graph)

    def replay(self, capture: Capture, stream: Stream) -> None:
        self._call(cuda.cuGraphLaunch, capture, stream)

    def destroy_capture(self, capture: Capture) -> None:
        self._call_alone(cuda.cuGraphExecDestroy, capture)


open_device = CudaDevice
