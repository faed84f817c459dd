"""From addresses to arrays: strides, packed types and ragged batches."""

import ctypes
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from hipserve_kernels import BadIndex
from hipserve_kernels.numpy.chunks import chunks, coordinates


def span(dims: Sequence[int], strides: Sequence[int]) -> int:
    return 1 + sum((extent - 1) * stride for extent, stride in zip(dims, strides, strict=True))


def strided(flat: ndarray, dims: Sequence[int], strides: Sequence[int]) -> ndarray:
    """A view of contiguous memory. NumPy refuses one that would reach past its end."""
    steps = [stride * flat.itemsize if extent > 1 else 0 for extent, stride in zip(dims, strides, strict=True)]
    return ndarray(dims, flat.dtype, flat.view(np.uint8), 0, steps)


def check_range(name: str, values: ndarray, low: int, high: int) -> None:
    """Fail the request unless every value lies from `low` to `high`, both included."""
    for value in (int(values.min()), int(values.max())) if values.size else ():
        if not low <= value <= high:
            raise BadIndex(f"{name} holds {value}; its values must be from {low} to {high}")


def check_offsets(name: str, offsets: ndarray, high: int) -> None:
    check_range(name, offsets, 0, high)
    for fall in np.flatnonzero(offsets[1:] < offsets[:-1])[:1]:
        raise BadIndex(f"{name} falls from {offsets[fall]} to {offsets[fall + 1]}; offsets must not decrease")


class Ragged:
    """The batches of a ragged tensor. An element exists if it lies before the start of the next batch."""

    def __init__(self, offsets: ndarray, multiplier: int, dims: Sequence[int], strides: Sequence[int]) -> None:
        offsets = offsets.reshape(-1)
        check_offsets("a ragged offset tensor", offsets, 2**62 // multiplier)
        bounds = offsets.astype(np.int64) * multiplier
        self.dims, self.strides = dims, strides
        self.starts = bounds[:-1]
        self.sizes = np.minimum(np.diff(bounds), span(dims[1:], strides[1:]))
        end, room = (self.starts + self.sizes)[self.sizes > 0].max(initial=0), span(dims, strides)
        if end > room:
            raise BadIndex(f"ragged offsets reach element {end} of a tensor whose strides span {room}")

    @property
    def lengths(self) -> ndarray:
        """Of each batch, along attention's sequence axis."""
        if self.strides[2] == 0:
            return np.where(self.sizes > 0, self.dims[2], 0)
        return np.minimum(-(-self.sizes // self.strides[2]), self.dims[2])

    def elements(self) -> Iterator[tuple[tuple[slice, ...], ndarray, ndarray]]:
        """For each chunk of the padded tensor: its index, which elements exist, and where those lie in memory."""
        for index in chunks(self.dims):
            batch, *others = coordinates(index)
            within = sum((at * stride for at, stride in zip(others, self.strides[1:], strict=True)), 0 * batch)
            exists = within < self.sizes[batch]
            yield index, exists, (self.starts[batch] + within)[exists]

    def clear(self, padded: ndarray) -> ndarray:
        """Zero the elements that do not exist."""
        for index, exists, _ in self.elements():
            padded[index][~exists] = 0
        return padded


def lanes(bits: int) -> Iterator[tuple[slice, slice, slice, int]]:
    """For each position in a group of packed values: its values, their bytes, the next bytes, and the first bit."""
    values, size = 8 // math.gcd(bits, 8), bits // math.gcd(bits, 8)
    for lane in range(values):
        byte, shift = divmod(lane * bits, 8)
        yield slice(lane, None, values), slice(byte, None, size), slice(byte + 1, None, size), shift


def unpack(packed: ndarray, bits: int) -> ndarray:
    """One byte for each of the values that are packed from the lowest bit up."""
    codes = np.empty(packed.size * 8 // bits, np.uint8)
    for values, low, high, shift in lanes(bits):
        lane = codes[values]
        np.right_shift(packed[low][: lane.size], shift, out=lane)
        if shift + bits > 8:
            lane |= packed[high][: lane.size] << (8 - shift)
    codes &= 2**bits - 1
    return codes


def pack(codes: ndarray, bits: int, packed: ndarray) -> None:
    packed[:] = 0
    for values, low, high, shift in lanes(bits):
        lane = codes[values] & (2**bits - 1)
        packed[low][: lane.size] |= lane << shift
        if shift + bits > 8:
            packed[high][: lane.size] |= lane >> (8 - shift)


class Place:
    """Where a launch finds a tensor: at the address in one of its arguments, or baked in as a value."""

    def __init__(
        self,
        dtype: str,
        dims: Sequence[int],
        strides: Sequence[int] = (),
        argument: int = 0,
        value: float | None = None,
        written: bool = False,
        packed_bits: int = 0,
        offset: int = 0,  # elements past the address, for packed types only
        ragged: tuple[dict[str, Any], int] | None = None,  # the place of the offsets, and their multiplier
    ) -> None:
        self.dtype, self.dims, self.strides = np.dtype(dtype), tuple(dims), strides
        self.argument, self.written, self.packed_bits, self.offset = argument, written, packed_bits, offset
        self.baked = None if value is None else np.full(dims, value, self.dtype)
        self.ragged = (Place(**ragged[0]), ragged[1]) if ragged else None
        self.staged = bool(packed_bits or ragged)  # a kernel works on a copy, since no view can express these
        if value is None:
            count = offset + span(dims, strides)
            self.memory: Any = ctypes.c_char * -(-count * (packed_bits or 8 * self.dtype.itemsize) // 8)
            self.steps = [step * self.dtype.itemsize * (n > 1) for n, step in zip(dims, strides, strict=True)]

    def read(self, addresses: Sequence[int]) -> ndarray:
        if self.baked is not None:
            return self.baked
        if not self.staged:
            return ndarray(self.dims, self.dtype, self.memory.from_address(addresses[self.argument]), 0, self.steps)
        if self.written:
            return np.empty(self.dims, self.dtype)
        flat = self._flat(addresses)[self.offset :]
        if not self.ragged:
            return strided(flat, self.dims, self.strides)
        padded = np.zeros(self.dims, self.dtype)
        for index, exists, positions in self.batches(addresses).elements():
            padded[index][exists] = flat[positions]
        return padded

    def write(self, addresses: Sequence[int], array: ndarray) -> None:
        """Put a staged copy in its place, and leave the elements between its own as they are."""
        flat = self._flat(addresses)
        if self.ragged:
            for index, exists, positions in self.batches(addresses).elements():
                flat[self.offset :][positions] = array[index][exists]
        else:
            strided(flat[self.offset :], self.dims, self.strides)[...] = array
        if self.packed_bits:
            pack(flat.view(np.uint8), self.packed_bits, self._bytes(addresses))

    def batches(self, addresses: Sequence[int]) -> Ragged:
        assert self.ragged
        offsets, multiplier = self.ragged
        return Ragged(offsets.read(addresses), multiplier, self.dims, self.strides)

    def _bytes(self, addresses: Sequence[int]) -> ndarray:
        return np.frombuffer(self.memory.from_address(addresses[self.argument]), np.uint8)

    def _flat(self, addresses: Sequence[int]) -> ndarray:
        raw = self._bytes(addresses)
        return (unpack(raw, self.packed_bits) if self.packed_bits else raw).view(self.dtype)
