"""Custom ops: those that hipDNN lacks and we define, and those of other plugins.

On the wire ours are `CustomOpAttributes` whose `data` is a JSON object of the fields that are not tensors.
"""

from dataclasses import field

from hipserve.errors import InvalidGraph
from hipserve.graph.data_type import DataType
from hipserve.graph.node import Node, Output
from hipserve.graph.tensor import Dims, Tensor, row_major


class CustomOp(Node, wire="CustomOpAttributes"):
    """An op with an id that is not ours. Only an engine from a plugin can run it."""

    op = "custom_op"

    custom_op_id: str
    input_tensors: tuple[Tensor, ...] = field(metadata={"wire": "input_tensor_uids"})
    output_tensors: tuple[Output, ...] = field(metadata={"wire": "output_tensor_uids"})
    data: bytes = b""

    def infer(self) -> None:
        for output in self.outputs:
            self.suggests(output, None)

    def check(self) -> None:
        if not self.custom_op_id or not self.outputs:
            raise InvalidGraph("a custom op needs a custom_op_id and at least one output")


class View(Node, wire="hipserve.view"):
    """Reads `x`, in logical row-major order, at `offset` and `strides` under the dims of `y`, in the same type."""

    op = "view"

    x: Tensor
    y: Output
    offset: int = 0
    strides: Dims = None  # type: ignore[assignment]  # row-major; `infer` fills it in

    def __post_init__(self) -> None:
        self._reshapes = self.strides is None

    def infer(self) -> None:
        self.suggests(self.y, None, data_type=self.x.data_type)
        if self._reshapes:
            self.strides = row_major(self.y.dims)

    def check(self) -> None:
        self.has_type(self.y, self.x.data_type)
        self.in_range("offset", 0, self.x.size - 1)
        self.has_entries("strides", len(self.y.dims), 0, 2**63 - 1)
        last = self.offset + sum((n - 1) * stride for n, stride in zip(self.y.dims, self.strides, strict=True))
        if last >= self.x.size:
            raise self.wrong_dims(
                self.y,
                f"at offset {self.offset} and strides {list(self.strides)} it reads element {last}, "
                f"but {self.x} ends at {self.x.size - 1}",
            )


class AlongAxis(Node):
    axis: int

    def split(self, tensor: Tensor) -> tuple[Dims, Dims]:
        """The extents before and after `axis`, which this makes non-negative."""
        self.has_rank(tensor, 1)
        rank = len(tensor.dims)
        self.in_range("axis", -rank, rank - 1)
        self.axis %= rank
        return tensor.dims[: self.axis], tensor.dims[self.axis + 1 :]


class Concat(AlongAxis, wire="hipserve.concat"):
    """`numpy.concatenate` of two or more tensors."""

    op = "concat"

    xs: tuple[Tensor, ...]
    y: Output

    def infer(self) -> None:
        if len(self.xs) < 2:
            raise InvalidGraph(f"it has {len(self.xs)} inputs; it needs two or more")
        first = self.xs[0]
        before, after = self.split(first)
        for x in self.xs:
            self.has_rank(x, len(first.dims), len(first.dims))
            self.has_dims(x, (*before, x.dims[self.axis], *after))
        extent = sum(x.dims[self.axis] for x in self.xs)
        self.produces(self.y, (*before, extent, *after), like=first, data_type=first.data_type)


class Gather(AlongAxis, wire="hipserve.gather"):
    """`numpy.take`: the dims of `index` replace `axis`."""

    op = "gather"

    x: Tensor
    index: Tensor
    y: Output

    def infer(self) -> None:
        before, after = self.split(self.x)
        self.produces(self.y, before + self.index.dims + after, data_type=self.x.data_type)

    def check(self) -> None:
        self.is_index(self.index)


class ScatterAdd(AlongAxis, wire="hipserve.scatter_add"):
    """The gradient of `gather`: adds `updates` into zeros, in a fixed order."""

    op = "scatter_add"

    updates: Tensor
    index: Tensor
    y: Output

    def infer(self) -> None:
        self.suggests(self.y, None, data_type=self.updates.data_type)
        before, after = self.split(self.y)
        self.has_dims(self.updates, before + self.index.dims + after)

    def check(self) -> None:
        self.is_index(self.index)


class Random(Node, wire="hipserve.random"):
    """Uniform numbers in [0, 1) from `seed`, one INT64, and `stream`. Every engine gives the same."""

    op = "random"

    seed: Tensor
    y: Output
    stream: int = 0

    def infer(self) -> None:
        self.suggests(self.y, None)

    def check(self) -> None:
        self.are_scalars(self.seed)
        self.has_type(self.seed, DataType.INT64)
        self.has_type(self.y, DataType.FLOAT, DataType.HALF, DataType.BFLOAT16, DataType.DOUBLE)
        self.in_range("stream", 0, 2**32 - 1)
