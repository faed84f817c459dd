"""What the operating system shows of a node's GPUs. It needs no driver library, so it can say why one finds nothing."""

import os
from pathlib import Path
from typing import NamedTuple

DEV, PCI = Path("/dev"), Path("/sys/bus/pci/devices")
GPU_CLASSES = ("0x03", "0x12")  # PCI's display controllers and processing accelerators


class Vendor(NamedTuple):
    pci_id: str
    driver: str
    control: str  # the device file that every process opens
    each_gpu: str  # a pattern for the files of single GPUs
    container_flags: str
    filters: tuple[str, ...]  # variables that hide GPUs


VENDORS = {
    "hip": Vendor(
        "0x1002",
        "amdgpu",
        "kfd",
        "dri/renderD*",
        "--device /dev/kfd --device /dev/dri",
        ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    ),
    "cuda": Vendor("0x10de", "nvidia", "nvidiactl", "nvidia[0-9]*", "--gpus all", ("CUDA_VISIBLE_DEVICES",)),
}


def has_gpu(runtime: str) -> bool:
    """A container sees the node's PCI bus even where it was given no device file."""
    vendor = VENDORS[runtime]
    return (DEV / vendor.control).exists() or any(
        file.read_text().strip() == vendor.pci_id and file.with_name("class").read_text().startswith(GPU_CLASSES)
        for file in PCI.glob("*/vendor")
    )


def obstacle(runtime: str) -> str | None:
    """What keeps this process from the driver, with the fix. One GPU is enough: a container is often given just one."""
    vendor = VENDORS[runtime]
    for pattern in (vendor.control, vendor.each_gpu):
        if not (files := sorted(DEV.glob(pattern))):
            return (
                f"{DEV / pattern} is missing; load the {vendor.driver} driver on the host, "
                f"and give a container {vendor.container_flags}"
            )
        if all(refusals := [_refusal(file, vendor) for file in files]):
            return refusals[0]
    return None


def filters(runtime: str) -> list[str]:
    return [f"{name}={os.environ[name]!r}" for name in VENDORS[runtime].filters if name in os.environ]


def _refusal(file: Path, vendor: Vendor) -> str | None:
    try:
        os.close(os.open(file, os.O_RDWR))  # os.access would miss a container's device rules
    except OSError as error:
        group = file.stat().st_gid
        return (
            f"user {os.geteuid()} cannot open {file} ({error.strerror}); add the user to group {group} "
            f"and log in again, or give a container {vendor.container_flags} --group-add {group}"
        )
    return None
