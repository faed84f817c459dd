"""Devices by name. A runtime is imported only when it is asked for."""

import re
from importlib import import_module

from hipserve.errors import DeviceUnavailable, UnknownDevice
from hipserve.runtime.device import Device

GPU_RUNTIMES = {"hip": "rocm", "cuda": "cuda"}  # and the extra that installs each one's bindings


def count_gpus(runtime: str) -> int:
    """Raises `DeviceUnavailable` with the reason where there is none. This starts the driver in the caller."""
    try:
        return import_module(f"hipserve.runtime.{runtime}").count_devices()
    except ImportError as error:
        raise DeviceUnavailable(f"{error}; install hipserve[{GPU_RUNTIMES[runtime]}]") from error
    except RuntimeError as error:  # both bindings open their library at the first call
        raise DeviceUnavailable(f"the {runtime} driver cannot be loaded: {error}") from error


def find_devices() -> list[str]:
    """The names of every GPU, else of the CPU."""
    names: list[str] = []
    for runtime in GPU_RUNTIMES:
        try:
            names += [f"{runtime}:{index}" for index in range(count_gpus(runtime))]
        except DeviceUnavailable:
            continue
    return names or ["cpu"]


def open_device(name: str) -> Device:
    if name in ("cpu", "interpreter"):
        return import_module(f"hipserve.runtime.{name}").open_device()
    if not (match := re.fullmatch("(hip|cuda):([0-9]+)", name)):
        raise UnknownDevice(f"unknown device {name!r}; a device is hip:N, cuda:N, cpu or interpreter")
    runtime, index = match[1], int(match[2])
    if index >= (count := count_gpus(runtime)):
        raise UnknownDevice(f"there is no {name}; the last {runtime} device is {runtime}:{count - 1}")
    return import_module(f"hipserve.runtime.{runtime}").open_device(index)
