"""The interpreter's instructions, changed to round as a GPU does and to check every address.

Triton holds bfloat16 and 8-bit floats as their bits, and then computes on those as if they were integers.
"""

import bisect
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np
import scipy.special
import triton.language as tl
from triton._C.libtriton import ir
from triton.runtime.interpreter import InterpreterBuilder, InterpreterOptions, TensorHandle, _get_np_dtype

from hipserve.runtime.device import DeviceFault

NARROW_FLOATS = {
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e4b8": ml_dtypes.float8_e4m3fnuz,
    "fp8e5": ml_dtypes.float8_e5m2,
    "fp8e5b16": ml_dtypes.float8_e5m2fnuz,
}
TF32_BITS = np.uint32(0xFFFFE000)


def numbers(handle: TensorHandle) -> np.ndarray:
    narrow = NARROW_FLOATS.get(handle.dtype.scalar.name)
    return handle.data if narrow is None else handle.data.view(narrow).astype(np.float32)


def rounded(values: np.ndarray, dtype: Any, toward_zero: bool = False) -> TensorHandle:
    stored = _get_np_dtype(dtype)
    if dtype.is_fp8():
        largest = float(ml_dtypes.finfo(NARROW_FLOATS[dtype.name]).max)
        values = np.clip(values, -largest, largest)  # both vendors' conversions saturate
    result = values.astype(NARROW_FLOATS.get(dtype.name, stored), copy=False)
    if toward_zero:
        result = result.view(f"u{result.itemsize}") - (np.abs(result.astype(values.dtype)) > np.abs(values))
    return TensorHandle(result.view(stored), dtype)


class Builder(InterpreterBuilder):
    def __init__(self) -> None:
        super().__init__()
        self.options = InterpreterOptions(sanitize_overflow=False)

    def begin(self, kernel: str, grid: tuple[int, int, int], ranges: dict[int, int]) -> None:
        self.set_grid_dim(*grid)
        self._kernel, self._ranges, self._starts = kernel, ranges, sorted(ranges)

    def _check(self, access: str, pointers: TensorHandle, mask: TensorHandle | None) -> None:
        """One instruction stays within one allocation, or else each of its addresses does."""
        addresses = pointers.data if mask is None else pointers.data[mask.data]
        size = _get_np_dtype(pointers.get_element_ty()).itemsize
        if addresses.size and not self._holds(int(addresses.min()), int(addresses.max()) + size):
            for address in np.unique(addresses).tolist():
                if not self._holds(address, address + size):
                    raise DeviceFault(
                        f"program {self.grid_idx} of {self._kernel} {access} {address:#x}, outside every allocation"
                    )

    def _holds(self, first: int, end: int) -> bool:
        index = bisect.bisect(self._starts, first) - 1
        return index >= 0 and end <= self._starts[index] + self._ranges[self._starts[index]]

    def create_masked_load(self, pointers: TensorHandle, mask: TensorHandle, *args: Any, **kwargs: Any) -> Any:
        self._check("reads", pointers, mask)
        return super().create_masked_load(pointers, mask, *args, **kwargs)

    def create_masked_store(self, pointers: TensorHandle, value: TensorHandle, mask: TensorHandle, *args: Any) -> Any:
        self._check("writes", pointers, mask)
        return super().create_masked_store(pointers, value, mask, *args)

    def create_atomic_rmw(self, op: Any, pointers: TensorHandle, value: Any, mask: TensorHandle, *args: Any) -> Any:
        self._check("updates", pointers, mask)
        return super().create_atomic_rmw(op, pointers, value, mask, *args)

    def create_atomic_cas(self, pointers: TensorHandle, *args: Any) -> Any:
        self._check("updates", pointers, None)
        return super().create_atomic_cas(pointers, *args)

    def cast_impl(self, source: TensorHandle, dtype: Any) -> TensorHandle:
        return rounded(numbers(source), dtype.scalar)

    def create_fp_to_fp(self, source: TensorHandle, dtype: Any, rounding: Any) -> TensorHandle:
        return rounded(numbers(source), dtype.scalar, toward_zero=rounding == ir.ROUNDING_MODE.RTZ)

    def get_bf16(self, value: float) -> TensorHandle:
        return rounded(np.array([value], np.float32), tl.bfloat16)

    def unary_op(self, operand: TensorHandle, op: Callable) -> TensorHandle:
        return rounded(op(numbers(operand)), operand.dtype.scalar)

    def binary_op(self, left: TensorHandle, right: TensorHandle, op: Callable) -> TensorHandle:
        if left.dtype.scalar.name in NARROW_FLOATS:
            values = op(numbers(left), numbers(right))
            result = TensorHandle(values, tl.int1) if values.dtype == bool else rounded(values, left.dtype.scalar)
        else:
            result = super().binary_op(left, right, op)
        if result.data.dtype == bool:  # Triton gives a comparison the type of its operands
            result.dtype = tl.int1
        return result

    def create_fma(self, x: TensorHandle, y: TensorHandle, z: TensorHandle) -> TensorHandle:
        return rounded(numbers(x).astype(np.float64) * numbers(y) + numbers(z), z.dtype.scalar)

    def create_erf(self, operand: TensorHandle) -> TensorHandle:
        return self.unary_op(operand, scipy.special.erf)

    def create_dot(self, a: TensorHandle, b: TensorHandle, sums: TensorHandle, precision: Any, _: Any) -> TensorHandle:
        wide = np.float32 if sums.data.dtype == np.float16 else sums.data.dtype
        left, right = numbers(a).astype(wide), numbers(b).astype(wide)
        if a.dtype.scalar == tl.float32 and precision == ir.INPUT_PRECISION.TF32:
            left, right = ((side.view(np.uint32) & TF32_BITS).view(np.float32) for side in (left, right))
        return rounded(left @ right + sums.data, sums.dtype.scalar)


BUILDER = Builder()
