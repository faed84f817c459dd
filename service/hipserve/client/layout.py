"""Arrays, and how a tensor lies in a buffer."""

import math
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from hipserve.errors import InvalidGraph, InvalidRequest
from hipserve.graph import DataType, Tensor, row_major
from hipserve.protocol import DATA_TYPES, TensorInfo
from hipserve_kernels.numpy.memory import pack, span, strided, unpack


def as_array(value: Any) -> np.ndarray:
    """A view, also of a PyTorch tensor whose type NumPy knows only through ml_dtypes."""
    if not hasattr(value, "detach"):
        array = np.asarray(value)
        return array if array.dtype.isnative else array.astype(array.dtype.newbyteorder())
    import torch

    if value.device.type != "cpu":
        raise InvalidRequest(f"a PyTorch tensor is on {value.device}; the client takes CPU tensors")
    same_size = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    dtype = data_type_of(value.dtype).numpy
    return value.detach().resolve_neg().view(same_size[dtype.itemsize]).numpy().view(dtype)


@cache
def data_type_of(dtype: Any) -> DataType:
    try:
        return DataType.of(dtype)
    except InvalidGraph:
        raise InvalidRequest(f"an array has the type {dtype}, which no tensor can have") from None


def raw_bytes(array: np.ndarray) -> memoryview:
    """In row-major order."""
    return array.ravel().view(np.uint8).data


class Layout(NamedTuple):
    data_type: DataType
    dims: tuple[int, ...]
    strides: tuple[int, ...]  # 0 along an axis of one element, where it makes no difference
    ragged: bool = False

    @staticmethod
    def of(like: Any) -> "Layout":
        """Of a graph's tensor, a plan's or a buffer's. An array stands for a row-major tensor."""
        if isinstance(like, Layout):
            return like
        if isinstance(like, int | tuple | list | str):  # as an array, a size or a shape would be a few integers
            raise TypeError(f"like takes a tensor, a buffer or an array, not {like!r:.40}; a size goes in nbytes")
        if isinstance(like, Tensor):
            if -1 in like.dims or len(like.strides) != len(like.dims):
                raise InvalidRequest(f"{like} has no shape yet; call graph.validate() first")
            fields = like.data_type, like.dims, like.strides, like.ragged_offset is not None
        elif isinstance(like, TensorInfo):
            fields = DATA_TYPES[like.datatype], like.shape, like.strides, like.ragged
        else:
            array = as_array(like)
            fields = data_type_of(array.dtype), array.shape, row_major(array.shape), False
        data_type, dims, strides, ragged = fields
        return Layout(data_type, dims, tuple(step * (n > 1) for n, step in zip(dims, strides, strict=True)), ragged)

    def __str__(self) -> str:
        return f"{'ragged ' * self.ragged}{self.data_type.protocol} {[*self.dims]} with strides {[*self.strides]}"

    @property
    def span(self) -> int:
        return span(self.dims, self.strides)

    @property
    def nbytes(self) -> int:
        return -(-self.span * self.data_type.bits // 8)

    def to_memory(self, value: Any, read: Callable[[], memoryview]) -> memoryview:
        """`read` gives what the memory holds now. It is kept in the gaps, where another tensor may lie."""
        array, bits = as_array(value), self.data_type.bits
        if array.dtype != self.data_type.numpy or array.shape != self.dims:
            raise InvalidRequest(f"the array is {array.dtype} {[*array.shape]}, but the buffer holds {self}")
        if self != Layout.of(array):
            has_gaps = math.prod(n for n, step in zip(self.dims, self.strides, strict=True) if step) < self.span
            memory = self._unpack(read()) if has_gaps else np.zeros(self.span, array.dtype)
            self._view(memory)[...] = array
            array = memory
        if bits >= 8:
            return raw_bytes(array)
        packed = np.empty(self.nbytes, np.uint8)
        pack(array.ravel().view(np.uint8), bits, packed)
        return packed.data

    def from_memory(self, memory: memoryview) -> np.ndarray:
        """A view, unless the type has under 8 bits."""
        return self._view(self._unpack(memory))

    def _unpack(self, memory: memoryview) -> np.ndarray:
        flat, bits = np.frombuffer(memory, np.uint8), self.data_type.bits
        return (unpack(flat, bits) if bits < 8 else flat).view(self.data_type.numpy)

    def _view(self, memory: np.ndarray) -> np.ndarray:
        if self.ragged:
            raise InvalidRequest("the layout of a ragged tensor depends on its offsets; use the buffer's bytes")
        return strided(memory, self.dims, self.strides)
