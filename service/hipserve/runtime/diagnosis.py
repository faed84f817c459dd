"""The checks of `hipserve doctor` on drivers, compilers and devices. Each failure names its cause and its fix."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module, metadata
from typing import Literal, NamedTuple

from hipserve.errors import DeviceUnavailable, HipserveError
from hipserve.runtime import node
from hipserve.runtime.device import DeviceFault
from hipserve.runtime.discovery import (
    GPU_RUNTIMES,
    LIBRARY_FIXES,
    count_gpus,
    driver,
    find_devices,
    install_extra,
    open_device,
)
from hipserve.settings import GIB, StartError

TRITON_VERSION = "3.9"
HIP_COMPILERS = {
    "hip": ("rocm.bindings.hiprtc", "hiprtc", LIBRARY_FIXES["hip"]),
    "cuda": ("cuda.bindings.nvrtc", "nvrtc", install_extra("cuda")),
}


class Finding(NamedTuple):
    check: str
    result: Literal["ok", "warning", "error"]
    detail: str


class Doubt(Exception):
    """The service will start, but something may not work."""


def attempt(name: str, check: Callable[[], str]) -> Finding:
    try:
        return Finding(name, "ok", check())
    except Doubt as doubt:
        return Finding(name, "warning", str(doubt))
    except (HipserveError, DeviceFault, StartError) as error:
        return Finding(name, "error", str(error))


def examine(wanted: Sequence[str]) -> Iterator[Finding]:
    """The devices that a service with this --device would open, and all that they need."""
    names = [name for name in wanted if name != "auto"]
    found, present = [], []
    if "auto" in wanted:
        present = [runtime for runtime in GPU_RUNTIMES if node.has_gpu(runtime)]
        with suppress(DeviceUnavailable):  # the checks below give each cause
            found = find_devices()
        if found == ["cpu"]:
            yield Finding("gpu", "ok", "this node has no AMD or NVIDIA GPU, so --device auto takes the CPU")
    names = [*dict.fromkeys(found + names)]
    for runtime in GPU_RUNTIMES:
        if any(name.startswith(f"{runtime}:") for name in names) or (runtime in present and not found):
            findings = list(_examine_runtime(runtime))
            yield from findings
            if findings[0].result == "error":  # each of its devices would only say the same
                names = [name for name in names if not name.startswith(f"{runtime}:")]
        elif runtime in present:
            cause = attempt(runtime, partial(_count, runtime)).detail
            yield Finding(f"{runtime} driver", "warning", f"--device auto leaves out this vendor's GPU: {cause}")
    for name in names:
        yield attempt(f"device {name}", partial(_open, name))


def _examine_runtime(runtime: str) -> Iterator[Finding]:
    yield (library := attempt(f"{runtime} library", partial(_library, runtime)))
    if library.result != "error":
        yield attempt(f"{runtime} driver", partial(_count, runtime))
        yield attempt(HIP_COMPILERS[runtime][1], partial(_hip_compiler, runtime))
    elif obstacle := node.obstacle(runtime):
        yield Finding(f"{runtime} driver", "error", obstacle)
    yield attempt("triton", partial(_triton, runtime))


def _library(runtime: str) -> str:
    with driver(runtime) as module:
        installed, expected = module.versions()
    name, bindings = (f"{runtime.upper()} {major}.{minor}" for major, minor in (installed, expected))
    # AMD asks for bindings of the library's own release. A CUDA driver runs the code of any release up to its major.
    if installed != expected if runtime == "hip" else installed[0] < expected[0]:
        raise Doubt(f"the library is {name}, but the bindings are made for {bindings}; {LIBRARY_FIXES[runtime]}")
    return name


def _count(runtime: str) -> str:
    return ", ".join([f"GPUs found: {count_gpus(runtime)}", *node.filters(runtime)])


def _hip_compiler(runtime: str) -> str:
    module, name, fix = HIP_COMPILERS[runtime]
    try:
        getattr(import_module(module), f"{name}Version")()
    except RuntimeError as error:
        raise Doubt(f"HIP_DIRECT and other engines in HIP C++ cannot compile ({error}); {fix}") from None
    return "it loads"


def _triton(runtime: str) -> str:
    try:
        version = metadata.version("triton")
    except metadata.PackageNotFoundError:
        raise DeviceUnavailable(f"Triton, which compiles the kernels, is missing; {install_extra(runtime)}") from None
    if not version.startswith(f"{TRITON_VERSION}."):
        raise Doubt(f"Triton is {version}, but the kernels are written for {TRITON_VERSION}; {install_extra(runtime)}")
    return version


def _open(name: str) -> str:
    device = open_device(name)
    free, total = device.memory()
    return f"{device.product}, target {device.target.name}, {free / GIB:.1f} of {total / GIB:.1f} GiB free"
