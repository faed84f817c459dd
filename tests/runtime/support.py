"""One small kernel for every device, and arrays in a device's memory."""

import ctypes
import functools

import numpy as np

from hipserve.engines.contract import Source
from hipserve.engines.toolchain import compile_kernel
from hipserve.runtime import Kernel

HEADER = "import triton\nimport triton.language as tl\n"

# An i32 before an i64 makes the packed arguments need padding.
ADD_SCALAR = Source(
    "triton",
    "add_scalar",
    HEADER
    + """
@triton.jit
def add_scalar(x, y, count, scalar, BLOCK: tl.constexpr):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(y + index, tl.load(x + index, index < count) + scalar, index < count)
""",
    ("*i64:16", "*i64:16", "i32", "i64"),
    block=128,
    constants={"BLOCK": 128},
)

compiled = functools.cache(lambda target: compile_kernel(ADD_SCALAR, target))


def load_add_scalar(device):
    if device.name != "cpu":
        return device.load(compiled(device.target))

    def add_scalar(args):
        x, y = (np.ctypeslib.as_array((ctypes.c_int64 * args[2]).from_address(at)) for at in args[:2])
        np.add(x, args[3], out=y)

    return Kernel(None, add_scalar)


def upload(device, stream, array):
    address = device.allocate(array.nbytes)
    device.copy(address, array.ctypes.data, array.nbytes, stream)
    device.synchronize(stream)
    return address


def download(device, stream, address, count, dtype=np.int64):
    array = np.empty(count, dtype)
    device.copy(array.ctypes.data, address, array.nbytes, stream)
    device.synchronize(stream)
    return array
