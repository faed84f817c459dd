"""Devices by name. A runtime is imported only when it is asked for."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType

from hipserve.errors import DeviceUnavailable, UnknownDevice
from hipserve.runtime import node
from hipserve.runtime.device import Device

GPU_RUNTIMES = {"hip": "rocm", "cuda": "cuda"}  # and the extra that installs each one's bindings
LIBRARY_FIXES = {
    "hip": "install ROCm 10.0, and set ROCM_PATH to the folder that holds its lib/libamdhip64.so",
    "cuda": "install NVIDIA's driver for CUDA 13, and give a container --gpus all",
}


@contextmanager
def driver(runtime: str) -> Iterator[ModuleType]:
    """The runtime's module. Missing bindings, library or function raise `DeviceUnavailable`, with the fix."""
    try:
        yield import_module(f"hipserve.runtime.{runtime}")
    except ImportError as error:
        raise DeviceUnavailable(f"the {runtime} bindings are missing ({error}); {install_extra(runtime)}") from error
    except RuntimeError as error:  # both bindings open their library, and look up a function, at the first call
        raise DeviceUnavailable(f"the {runtime} library does not load ({error}); {LIBRARY_FIXES[runtime]}") from error


def install_extra(runtime: str) -> str:
    return f"run `pip install '.[{GPU_RUNTIMES[runtime]}]'` in hipserve's source folder"


def count_gpus(runtime: str) -> int:
    """Raises `DeviceUnavailable` with the cause and the fix where there is none. This starts the driver."""
    with driver(runtime) as module:
        try:
            return module.count_devices()
        except DeviceUnavailable as error:
            hidden = " and ".join(node.filters(runtime))
            cause = node.obstacle(runtime) or (hidden and f"check {hidden}, which may hide it")
            raise DeviceUnavailable(
                f"{error}: {cause or 'check that the kernel driver suits the library, and read `dmesg`'}"
            ) from None


def find_devices() -> list[str]:
    """The names of every GPU, else of the CPU. A node whose GPUs are all unusable raises `DeviceUnavailable`."""
    names: list[str] = []
    causes = []
    for runtime in GPU_RUNTIMES:
        try:
            names += [f"{runtime}:{index}" for index in range(count_gpus(runtime))]
        except DeviceUnavailable as error:
            if node.has_gpu(runtime):
                causes.append(f"{error}. ")
    if causes and not names:
        raise DeviceUnavailable(
            f"this node has a GPU that cannot be used: {''.join(causes)}"
            "`hipserve doctor` checks the rest; --device cpu runs without the GPU"
        )
    return names or ["cpu"]


def open_device(name: str) -> Device:
    if name in ("cpu", "interpreter"):
        return import_module(f"hipserve.runtime.{name}").open_device()
    if not (match := re.fullmatch("(hip|cuda):([0-9]+)", name)):
        raise UnknownDevice(f"unknown device {name!r}; a device is hip:N, cuda:N, cpu or interpreter")
    runtime, index = match[1], int(match[2])
    if index >= (count := count_gpus(runtime)):
        raise UnknownDevice(f"there is no {name}; the last {runtime} device is {runtime}:{count - 1}")
    with driver(runtime) as module:
        try:
            return module.open_device(index)
        except UnknownDevice as error:
            raise UnknownDevice(
                f"the architecture of {name} is not supported ({error}); name other devices with --device"
            ) from None
