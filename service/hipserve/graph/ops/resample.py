"""Pooling and its gradient."""

from math import prod

import numpy as np

from hipserve.graph.data_type import DataType
from hipserve.graph.enums import PaddingMode, ResampleMode
from hipserve.graph.node import Output
from hipserve.graph.ops.window import Windowed
from hipserve.graph.tensor import Dims, Tensor


class Resample(Windowed):
    window: Dims
    resample_mode: ResampleMode
    padding_mode: PaddingMode = PaddingMode.PADDING_NOT_SET

    def result_dims(self, image: Tensor) -> Dims:
        self.has_entries("window", self.spatial_rank(image), 1)
        return (*image.dims[:2], *self.positions(image, self.window))

    def can_address(self, index: Tensor, image: Tensor) -> None:
        self.is_index(index)
        volume, limits = prod(image.dims[2:]), np.iinfo(index.data_type.numpy)
        # MIOpen's rule for unsigned types, whose maximum means "no element".
        needed = volume - 1 if limits.min else volume + 1
        if limits.max < needed:
            raise self.wrong_type(index, f"a wider type: a channel of {image} has {volume} elements")


class ResampleFwd(Resample, wire="ResampleFwdAttributes"):
    """Max or average pooling over one to three spatial axes. `index` is each maximum's position in its channel."""

    op = "resample_fwd"

    x: Tensor
    y: Output
    index: Output | None = None
    generate_index: bool | None = None

    def infer(self) -> None:
        dims = self.result_dims(self.x)
        self.produces(self.y, dims, like=self.x)
        self.produces(self.index, dims, like=self.x, data_type=DataType.INT32)

    def check(self) -> None:
        self.is_set("resample_mode")
        if self.resample_mode is not ResampleMode.MAXPOOL:
            self.excludes("average pooling", "index")
        elif self.generate_index:
            self.needs("generate_index", "index")
        if self.index:
            self.can_address(self.index, self.x)


class ResampleBwd(Resample, wire="ResampleBwdAttributes"):
    """The gradient of pooling. Max pooling needs `index`. Unless set, `dx` has the smallest dims that fit."""

    op = "resample_bwd"

    dy: Tensor
    dx: Output
    index: Tensor | None = None

    def infer(self) -> None:
        self.has_entries("window", self.spatial_rank(self.dy), 1)
        self.suggests(self.dx, (*self.dy.dims[:2], *self.smallest_image(self.dy, self.window)), self.dy)
        self.has_rank(self.dx, len(self.dy.dims), len(self.dy.dims))
        self.has_dims(self.dy, self.result_dims(self.dx))
        self.has_dims(self.index, self.dy.dims)

    def check(self) -> None:
        self.is_set("resample_mode")
        if self.resample_mode is ResampleMode.MAXPOOL:
            self.needs("max pooling", "index")
            assert self.index
            self.can_address(self.index, self.dx)
