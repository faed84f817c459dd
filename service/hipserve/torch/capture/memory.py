"""The value that each storage holds. Views need no lowering, and a write through one is seen through all."""

from collections.abc import Sequence
from typing import NamedTuple

import torch

from hipserve.graph import row_major
from hipserve.torch.lowering import Refusal
from hipserve.torch.lowering.indexing import assign
from hipserve.torch.values import Constant, Dims, Value, constant, paste, permute, reshape, view


def axis_order(strides: Sequence[int]) -> list[int]:
    """From outermost to innermost."""
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


def is_dense(dims: Sequence[int], strides: Sequence[int]) -> bool:
    axes = [axis for axis in axis_order(strides) if dims[axis] > 1]
    return tuple(strides[axis] for axis in axes) == row_major([dims[axis] for axis in axes])


class _Content(NamedTuple):
    value: Value
    strides: Dims  # of the value in the storage, which it fills

    def in_storage_order(self) -> Value:
        return permute(self.value, axis_order(self.strides))


class Memory:
    def __init__(self) -> None:
        self._contents: dict[torch.UntypedStorage, _Content] = {}

    def read(self, tensor: torch.Tensor) -> Value:
        if not tensor.numel():
            return constant(torch.empty(tensor.shape, dtype=tensor.dtype))
        content = self._contents[tensor.untyped_storage()]
        if tensor.dtype is not content.value.dtype:
            raise Refusal(f"it reads the bits of {content.value.dtype} as {tensor.dtype}")
        if (tensor.shape, tensor.stride()) == (content.value.dims, content.strides):
            return content.value
        return view(content.in_storage_order(), tensor.shape, tensor.stride(), int(tensor.storage_offset()))

    def write(self, tensor: torch.Tensor, value: Value) -> None:
        storage = tensor.untyped_storage()
        old = self._contents.get(storage)
        if is_dense(value.dims, tensor.stride()) and (old is None or old.value.size == value.size):
            self._contents[storage] = _Content(value, tensor.stride())
        elif old is None:
            raise Refusal(f"its result has gaps or overlaps: strides {list(tensor.stride())}")
        else:
            whole = _patched(old.in_storage_order(), tensor, value)
            self._contents[storage] = _Content(whole, row_major(whole.dims))


def _patched(whole: Value, part: torch.Tensor, value: Value) -> Value:
    """A slice is pasted in. Anything else goes through a table of positions."""
    offset, strides = int(part.storage_offset()), row_major(whole.dims)
    if isinstance(whole, Constant) and isinstance(value, Constant):
        data = whole.data.clone(memory_format=torch.contiguous_format)
        data.as_strided(value.dims, part.stride(), offset).copy_(value.data)
        return constant(data)
    corner = [offset // stride % extent for extent, stride in zip(whole.dims, strides, strict=True)]
    extents = {stride: extent for extent, stride in zip(value.dims, part.stride(), strict=True) if extent > 1}
    box = [extents.pop(stride, 1) if extent > 1 else 1 for extent, stride in zip(whole.dims, strides, strict=True)]
    if not extents and all(start + n <= extent for start, n, extent in zip(corner, box, whole.dims, strict=True)):
        return paste(whole, reshape(permute(value, axis_order(part.stride())), box), corner)
    return assign(whole, torch.arange(whole.size).as_strided(value.dims, part.stride(), offset), value)
