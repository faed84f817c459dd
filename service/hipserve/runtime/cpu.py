"""The host's processor, running the NumPy kernels."""

from collections.abc import Sequence

from hipserve.errors import InvalidRequest, OutOfMemory
from hipserve.runtime.device import Kernel
from hipserve.runtime.host import HostDevice
from hipserve.target import Binary
from hipserve_kernels import BadIndex
from hipserve_kernels.numpy import call


class CpuDevice(HostDevice):
    def __init__(self) -> None:
        super().__init__("cpu")

    def load(self, binary: Binary) -> Kernel:
        return Kernel(binary, call(binary.image))

    def _run(self, kernel: Kernel, grid: tuple[int, int, int], args: Sequence[int]) -> None:
        try:
            kernel.function(args)
        except BadIndex as error:
            raise InvalidRequest(str(error)) from error
        except MemoryError as error:
            raise OutOfMemory(f"cpu has no room for the temporary arrays of {kernel.binary.name}: {error}") from error


open_device = CpuDevice
