"""GPU kernels on host memory, in Triton's interpreter. What would crash a GPU, or corrupt its memory, is a fault."""

import itertools
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime.interpreter import TensorHandle, _get_np_dtype

from hipserve.runtime.device import DeviceFault, Kernel
from hipserve.runtime.host import HostDevice
from hipserve.runtime.interpreter.builder import BUILDER
from hipserve.runtime.interpreter.language import interpreted
from hipserve.target import Binary
from hipserve.triton_source import define

GRID_LIMITS = (2**31 - 1, 65535, 65535)


class InterpreterDevice(HostDevice):
    def __init__(self) -> None:
        super().__init__("interpreter")

    def load(self, binary: Binary) -> Kernel:
        text, signature, constants = pickle.loads(binary.image)  # code either way, and never read from a disk
        return Kernel(binary, define(text, binary.name), (signature, constants))

    def _run(self, kernel: Kernel, grid: tuple[int, int, int], args: Sequence[int]) -> None:
        if not all(0 < extent <= limit for extent, limit in zip(grid, GRID_LIMITS, strict=True)):
            raise DeviceFault(f"{kernel.binary.name} has the grid {grid}; a GPU takes 1 to {GRID_LIMITS}")
        signature, constants = kernel.module
        values = [_argument(kernel.binary.name, kind, value) for kind, value in zip(signature, args, strict=True)]
        names = [name for name in kernel.function.arg_names if name not in constants]
        arguments = dict(zip(names, values, strict=False)) | constants  # one more value is the compiler's scratch
        with interpreted(), np.errstate(all="ignore"):
            BUILDER.begin(kernel.binary.name, grid, self.ranges.copy())
            # Last to first: a kernel that leans on the order of its programs should fail here too.
            for program in itertools.product(*(reversed(range(extent)) for extent in grid)):
                BUILDER.set_grid_idx(*program)
                kernel.function(**arguments)


def _argument(kernel: str, kind: str, value: int) -> Any:
    name, _, multiple = kind.partition(":")
    if multiple and value % int(multiple):
        raise DeviceFault(f"{kernel} was compiled for an argument of type {kind}, but is given {value:#x}")
    dtype = tl.str_to_ty(name, None)
    return tl.tensor(TensorHandle(np.array([value], _get_np_dtype(dtype)), dtype), dtype)


open_device = InterpreterDevice
