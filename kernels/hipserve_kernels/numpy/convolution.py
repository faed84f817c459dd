"""Convolution and its gradients, as matrix products with the unfolded patches of a few images at a time."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from hipserve_kernels.numpy import depthwise
from hipserve_kernels.numpy.chunks import Index, chunks, extents, store
from hipserve_kernels.numpy.matmul import for_blas
from hipserve_kernels.numpy.memory import span, strided

UNFOLDED = 2**18  # elements of patches that stay in the cache
POSITIONS = 1024  # outputs that make a product worth its pass over the weights
LARGEST = 2**23  # elements of patches, where that many positions do not fit the cache
FEW_CHANNELS = 16
WHOLE = (slice(None),) * 3  # every group, channel and image


def overlaps(outputs: slice, taps: int, extent: int, stride: int, dilation: int, pre: int) -> list[tuple[Any, ...]]:
    """Along one axis, runs of (output, tap, input) inside the input: one for each tap, or output if those are fewer."""
    count, origin = outputs.stop - outputs.start, outputs.start * stride - pre
    by_tap = taps <= count
    (runs, spacing), (length, step) = ((taps, dilation), (count, stride))[:: 1 if by_tap else -1]
    found = []
    for fixed in range(runs):
        start = origin + fixed * spacing
        first, last = max(0, -(start // step)), min(length - 1, (extent - 1 - start) // step)
        if first <= last:
            run, inputs = slice(first, last + 1), slice(start + first * step, start + last * step + 1, step)
            found.append((run, fixed, inputs) if by_tap else (fixed, run, inputs))
    return found


class Convolution:
    """Tensors are seen as [groups, channels of a group, batch, *spatial], and patches as [groups, depth, positions]."""

    def __init__(
        self,
        x: ndarray,
        w: ndarray,
        y: ndarray,
        dtype: np.dtype,
        groups: int,
        stride: Sequence[int],
        dilation: Sequence[int],
        pre_padding: Sequence[int],
        conv_mode: str,
        channels_last: bool = True,
        **_: Any,
    ) -> None:
        self.x, self.y = (np.moveaxis(a.reshape(len(a), groups, -1, *a.shape[2:]), 0, 2) for a in (x, y))
        self.dtype, self.taps = dtype, w.shape[2:]
        self.axes = list(zip(self.taps, x.shape[2:], stride, dilation, pre_padding, strict=True))
        # Copies run along the channels or along a row of the image, whichever is longer or is contiguous already.
        channels = w.shape[1]
        self.channels_last = channels_last and channels > (8 if x.strides[1] == x.itemsize else 2 * y.shape[-1])
        if conv_mode == "CONVOLUTION":
            w = np.flip(w, tuple(range(2, w.ndim)))
        w = w.reshape(groups, -1, *w.shape[1:])
        self.w = np.moveaxis(w, 2, -1) if self.channels_last else w
        self.depth = channels * math.prod(self.taps)
        width = max(self.depth, w.shape[1])
        wanted = min(POSITIONS, 16 * w.shape[1])
        self.positions = max(UNFOLDED // width, min(wanted, LARGEST // width))

    def images(self) -> Iterator[Index]:
        """Chunks of groups and of the batch."""
        size = max(math.prod(self.y.shape[3:]), math.prod(self.x.shape[3:]) // (4 * math.prod(self.taps)))
        for groups, batch in chunks((len(self.x), self.x.shape[2]), self.positions // size):
            yield groups, slice(None), batch

    def outputs(self) -> Iterator[Index]:
        return chunks(self.y.shape[3:], self.positions)

    def blank(self, dims: Sequence[int]) -> ndarray:
        """Zeros for images, laid out as the patches are."""
        if self.channels_last:
            return np.moveaxis(np.zeros((dims[0], *dims[2:], dims[1]), self.dtype), -1, 1)
        return np.zeros(dims, self.dtype)

    def load(self, images: ndarray) -> ndarray:
        if images.dtype == self.dtype and images.strides[1 if self.channels_last else -1] <= images.itemsize:
            return images
        store(loaded := self.blank(images.shape), images)
        return loaded

    def pairs(self, patches: ndarray, images: ndarray, outputs: Index) -> Iterator[tuple[ndarray, ndarray]]:
        """Matching views of the patches and of the images, which together cover every tap that is not padding."""
        (groups, channels, batch), rank = images.shape[:3], len(outputs)
        if self.channels_last:
            boxes = patches.mT.reshape(groups, batch, *extents(outputs), *self.taps, channels)
            order = [2 * rank + 2, 1, *(axis for i in range(rank) for axis in (2 + i, 2 + rank + i))]
        else:
            boxes = patches.reshape(groups, channels, *self.taps, batch, *extents(outputs))
            order = [1, 2 + rank, *(axis for i in range(rank) for axis in (3 + rank + i, 2 + i))]
        boxes = boxes.transpose(0, *order)
        for runs in itertools.product(*(overlaps(cut, *axis) for cut, axis in zip(outputs, self.axes, strict=True))):
            yield boxes[(..., *(at for run in runs for at in run[:2]))], images[(..., *(run[2] for run in runs))]

    def unfold(self, images: ndarray, outputs: Index) -> ndarray:
        patches = self.blank((len(images), self.depth, images.shape[2] * math.prod(extents(outputs))))
        for patch, pixels in self.pairs(patches, images, outputs):
            patch[...] = pixels
        return patches

    def matrices(self, array: ndarray) -> ndarray:
        """Weights or outputs as [groups, filters, the rest]."""
        return for_blas(array.reshape(*array.shape[:2], -1), self.dtype)

    def columns(self, y: ndarray) -> ndarray:
        """A chunk of outputs, with a column for each column of its patches."""
        return self.matrices(y)

    def fill(self, y: ndarray, weights: ndarray, patches: ndarray) -> None:
        by_columns = y.shape[1] > 1 and y.strides[1] == y.itemsize
        store(y, multiply(weights, patches, by_columns).reshape(y.shape))


class Flattened(Convolution):
    """For groups of few channels, where copying costs more than multiplying.

    At stride 1 a tap is one shift of the whole padded image, so it takes one long copy. The columns that wrap
    around the image's edge are spare.
    """

    def __init__(self, x: ndarray, w: ndarray, y: ndarray, **fields: Any) -> None:
        super().__init__(x, w, y, **fields, channels_last=False)
        self.padded = self.padded_dims(w, y, fields["dilation"])
        self.crop = WHOLE + tuple(slice(extent) for extent in y.shape[2:])

    @staticmethod
    def padded_dims(w: ndarray, y: ndarray, dilation: Sequence[int]) -> list[int]:
        return [n + (taps - 1) * step for n, taps, step in zip(y.shape[2:], w.shape[2:], dilation, strict=True)]

    @classmethod
    def suits(cls, x: ndarray, w: ndarray, y: ndarray, fields: dict[str, Any]) -> bool:
        padded = cls.padded_dims(w, y, fields["dilation"])
        holds = all(0 <= pre <= p - n for pre, p, n in zip(fields["pre_padding"], padded, x.shape[2:], strict=True))
        small = math.prod(padded) <= min(2 * y[0, 0].size, LARGEST // max(w[0].size, len(w) // fields["groups"]))
        return holds and small and max(fields["stride"]) == 1 and fields["groups"] > 1 and w.shape[1] <= FEW_CHANNELS

    def images(self) -> Iterator[Index]:
        dims = len(self.x), self.x.shape[2]
        for groups, batch in chunks(dims, 2 * self.positions // math.prod(self.padded), strides=(0, 1)):
            yield groups, slice(None), batch

    def outputs(self) -> Iterator[Index]:
        return chunks(self.y.shape[3:], self.y.size)

    def load(self, images: ndarray) -> ndarray:
        return images

    def unfold(self, images: ndarray, outputs: Index) -> ndarray:
        groups, channels, batch = images.shape[:3]
        length = batch * math.prod(self.padded)
        shifts = [axis[3] * math.prod(self.padded[i + 1 :]) for i, axis in enumerate(self.axes)]
        flat = np.zeros(groups * channels * length + span(self.taps, shifts) - 1, self.dtype)
        padded = flat[: groups * channels * length].reshape(*images.shape[:3], *self.padded)
        store(padded[WHOLE + tuple(slice(pre, pre + extent) for _, extent, _, _, pre in self.axes)], images)
        patches = strided(flat, (groups * channels, *self.taps, length), (length, *shifts, 1))
        return np.ascontiguousarray(patches).reshape(groups, self.depth, length)

    def columns(self, y: ndarray) -> ndarray:
        padded = np.zeros((*y.shape[:3], *self.padded), self.dtype)
        store(padded[self.crop], y)
        return self.matrices(padded)

    def fill(self, y: ndarray, weights: ndarray, patches: ndarray) -> None:
        store(y, multiply(weights, patches, False).reshape(*y.shape[:3], *self.padded)[self.crop])


def multiply(a: ndarray, b: ndarray, by_columns: bool) -> ndarray:
    if a.shape[-1] == 1:  # an outer product, which NumPy's matmul does not hand to BLAS
        return (a.mT * b.mT).mT if by_columns else a * b
    return (b.mT @ a.mT).mT if by_columns else a @ b


def forward(x: ndarray, w: ndarray, y: ndarray, **fields: Any) -> None:
    if depthwise.suits(x, w, y, fields):
        return depthwise.forward(x, w, y, **fields)
    conv = (Flattened if Flattened.suits(x, w, y, fields) else Convolution)(x, w, y, **fields)
    weights = conv.matrices(conv.w)
    for chunk in conv.images():
        images = conv.load(conv.x[chunk])
        for outputs in conv.outputs():
            conv.fill(conv.y[chunk + outputs], weights[chunk[0]], conv.unfold(images, outputs))


def data_gradient(dy: ndarray, w: ndarray, dx: ndarray, **fields: Any) -> None:
    groups, (filters, channels, *taps) = fields["groups"], w.shape
    if max(fields["stride"]) == 1 and filters <= groups * channels and 4 * w.size <= dy.size:
        # The convolution with the transposed, reversed filters needs no sums across patches.
        w = w.reshape(groups, -1, channels, *taps).swapaxes(1, 2).reshape(groups * channels, -1, *taps)
        axes = zip(taps, fields["dilation"], fields["pre_padding"], strict=True)
        fields["pre_padding"] = [(count - 1) * step - pre for count, step, pre in axes]
        return forward(dy, np.flip(w, tuple(range(2, w.ndim))), dx, **fields)
    conv = Convolution(dx, w, dy, **fields)
    weights = conv.matrices(conv.w)
    for chunk in conv.images():
        images = conv.blank(conv.x[chunk].shape)
        for outputs in conv.outputs():
            patches = multiply(weights[chunk[0]].mT, conv.matrices(conv.y[chunk + outputs]), conv.channels_last)
            for patch, pixels in conv.pairs(patches, images, outputs):
                pixels += patch
        store(conv.x[chunk], images)


def weight_gradient(x: ndarray, dy: ndarray, dw: ndarray, **fields: Any) -> None:
    if depthwise.suits(x, dw, dy, fields):
        return depthwise.weight_gradient(x, dy, dw, **fields)
    # Spare columns are multiplied by zero, which would turn an infinity into NaN.
    flattened = Flattened.suits(x, dw, dy, fields) and np.isfinite(x.sum(dtype=fields["dtype"]))
    conv = (Flattened if flattened else Convolution)(x, dw, dy, **fields)
    sums = np.zeros((*conv.w.shape[:2], conv.depth), conv.dtype)
    for chunk in conv.images():
        images = conv.load(conv.x[chunk])
        for outputs in conv.outputs():
            sums[chunk[0]] += conv.columns(conv.y[chunk + outputs]) @ conv.unfold(images, outputs).mT
    store(conv.w, sums.reshape(conv.w.shape))
