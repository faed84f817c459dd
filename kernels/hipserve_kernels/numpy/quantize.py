"""Block-scale quantization, both ways."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from hipserve_kernels import BadIndex
from hipserve_kernels.numpy.chunks import CHUNK, chunks, coordinates, store
from hipserve_kernels.numpy.convert import convert, convert_toward, is_float, limits


def dequantize(
    x: ndarray, scale: ndarray, y: ndarray, blocks: Sequence[int], is_negative_scale: bool, dtype: np.dtype, **_: Any
) -> None:
    for index in chunks(x.shape, strides=x.strides):
        factor = convert(scale[tuple(at // block for at, block in zip(coordinates(index), blocks, strict=True))], dtype)
        store(y[index], convert(x[index], dtype) * (np.exp2(-factor) if is_negative_scale else factor))


def quantize(
    x: ndarray, y: ndarray, scale: ndarray, block_size: int, block_axis: int, dtype: np.dtype, **_: Any
) -> None:
    x, y, scale = (np.moveaxis(array, block_axis, -1) for array in (x, y, scale))
    for blocks in chunks(scale.shape, CHUNK // block_size, scale.strides):
        index = (*blocks[:-1], slice(blocks[-1].start * block_size, blocks[-1].stop * block_size))
        values = convert(x[index], dtype)
        largest = np.maximum.reduceat(np.abs(values), np.arange(0, values.shape[-1], block_size), axis=-1)
        for bad in largest[~np.isfinite(largest)][:1]:
            raise BadIndex(f"a block to quantize holds {bad}; its values must be finite")
        scale[blocks] = convert_toward(largest.astype(np.float64) / limits(y.dtype)[1], scale.dtype, up=True)
        divisor = convert(scale[blocks], dtype)[..., np.arange(values.shape[-1]) // block_size]
        scaled = np.clip(np.where(divisor == 0, 0, values / divisor), *np.array(limits(y.dtype), dtype))
        store(y[index], scaled if is_float(y.dtype) else np.rint(scaled))
