"""Quantization with one scale for each block of elements."""

from hipserve.errors import InvalidGraph
from hipserve.graph.data_type import DataType
from hipserve.graph.node import Node, Output
from hipserve.graph.tensor import Dims, Tensor, packed


def _block_counts(x: Tensor, blocks: Dims) -> Dims:
    return tuple(-(-extent // block) for extent, block in zip(x.dims, blocks, strict=True))


class BlockScaleDequantize(Node, wire="BlockScaleDequantizeAttributes"):
    """Multiplies each block of `x` by its `scale`, or by `2 ** -scale`. `block_size` covers the trailing axes."""

    op = "block_scale_dequantize"

    x: Tensor
    scale: Tensor
    y: Output
    block_size: Dims
    is_negative_scale: bool = False

    @property
    def blocks(self) -> Dims:
        """A block's extent on every axis."""
        return (1,) * (len(self.x.dims) - len(self.block_size)) + self.block_size

    def infer(self) -> None:
        self.has_rank(self.x, 1)
        if not 1 <= len(self.block_size) <= len(self.x.dims):
            raise InvalidGraph(f"block_size has {len(self.block_size)} entries; it needs 1 to {len(self.x.dims)}")
        self.has_entries("block_size", len(self.block_size), 1)
        self.has_dims(self.scale, _block_counts(self.x, self.blocks))
        self.produces(self.y, self.x.dims, like=self.x)


class BlockScaleQuantize(Node, wire="BlockScaleQuantizeAttributes"):
    """Scales each block along `axis` (the last by default) into the range of the type of `y`.

    `transpose` only makes `axis` the innermost of the strides that the builder infers.
    """

    op = "block_scale_quantize"

    x: Tensor
    y: Output
    scale: Output
    block_size: int
    axis: int | None = None
    transpose: bool = False

    @property
    def block_axis(self) -> int:
        return len(self.x.dims) - 1 if self.axis is None else self.axis

    @property
    def blocks(self) -> Dims:
        """A block's extent on every axis."""
        return tuple(self.block_size if axis == self.block_axis else 1 for axis in range(len(self.x.dims)))

    def infer(self) -> None:
        self.has_rank(self.x, 1)
        self.in_range("axis", 0, len(self.x.dims) - 1)
        self.in_range("block_size", 1)
        self.produces(self.y, self.x.dims, like=self.x, data_type=DataType.FP8_E4M3)
        self.produces(self.scale, _block_counts(self.x, self.blocks), like=self.x, data_type=DataType.FP8_E8M0)
        for output in self.outputs:
            if self.transpose and "strides" in output.inferred:
                output.strides = packed(output.dims, sorted(self.x.axis_order, key=self.block_axis.__eq__))

    def check(self) -> None:
        self.are_floats(self.x, self.scale)
        if self.y.data_type in (DataType.BOOLEAN, DataType.FP8_E8M0):
            raise self.wrong_type(self.y, "a numeric type that has a zero")
