"""Devices under one contract, and the pools that share one among requests. Nothing here knows a graph."""

from hipserve.runtime.buffer_pool import Block, BufferPool
from hipserve.runtime.device import ALIGNMENT, Capture, Command, Device, DeviceFault, Event, Kernel, Memory, Stream
from hipserve.runtime.discovery import GPU_RUNTIMES, count_gpus, find_devices, open_device
from hipserve.runtime.handle_pool import STATUS_WORDS, Handle, HandlePool

__all__ = [
    "ALIGNMENT",
    "GPU_RUNTIMES",
    "STATUS_WORDS",
    "Block",
    "BufferPool",
    "Capture",
    "Command",
    "Device",
    "DeviceFault",
    "Event",
    "Handle",
    "HandlePool",
    "Kernel",
    "Memory",
    "Stream",
    "count_gpus",
    "find_devices",
    "open_device",
]
