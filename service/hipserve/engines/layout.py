"""Where each tensor lies: real ones as the graph says, virtual ones as suits their kernels, and views in place."""

from collections.abc import Sequence

from hipserve.engines.contract import Operand, Slot
from hipserve.engines.index import Index, axes, combine, unflatten, variables
from hipserve.graph import (
    ConvolutionBwd,
    ConvolutionFwd,
    ConvolutionWrw,
    Gather,
    Graph,
    Matmul,
    MoeGroupedMatmul,
    MoeGroupedMatmulBwd,
    Node,
    ScatterAdd,
    Tensor,
    View,
    row_major,
)
from hipserve.target import Target

CONVOLUTIONS = (ConvolutionFwd, ConvolutionBwd, ConvolutionWrw)
_ROW_MAJOR = (Matmul, MoeGroupedMatmul, MoeGroupedMatmulBwd, View, Gather, ScatterAdd)


def dense(dims: Sequence[int], like: Sequence[int]) -> tuple[int, ...]:
    """Strides without gaps, in the axis order of the strides `like`."""
    strides, step = [0] * len(dims), 1
    for axis in sorted(range(len(dims)), key=lambda axis: (like[axis], -axis)):
        strides[axis], step = step, step * dims[axis]
    return tuple(strides)


def channels_last(dims: Sequence[int]) -> tuple[int, ...]:
    return dense(dims, (len(dims), 0, *range(len(dims) - 1, 1, -1)))


def viewed(view: View, at: Sequence[Index]) -> list[Index]:
    """The coordinates in a view's input of the output element `at`."""
    return unflatten(combine(zip(at, view.strides, strict=True), view.offset), view.x.dims)


def place(graph: Graph, target: Target) -> dict[Tensor, Operand]:
    """Tensors that share a slot are views of one another. Baked scalars have no place."""
    operands = {tensor: _own(tensor) for tensor in graph.inputs}
    convolved = {
        tensor for node in graph.nodes if isinstance(node, CONVOLUTIONS) for tensor in node.inputs + node.outputs
    }
    for node in graph.ordered:
        for tensor in node.outputs:
            if not tensor.virtual or tensor.ragged_offset:
                operands[tensor] = _own(tensor)
            elif isinstance(node, View) and node.x in operands and (alias := _alias(node, operands[node.x])):
                operands[tensor] = alias
            else:
                for_matrix_cores = tensor in convolved and target.backend != "cpu"
                strides = channels_last(tensor.dims) if for_matrix_cores else _follow(node, tensor, operands)
                nbytes = -(-tensor.size * tensor.data_type.bits // 8)
                operands[tensor] = Operand(Slot(nbytes), tensor.data_type, tensor.dims, strides)
    return operands


def _own(tensor: Tensor) -> Operand:
    return Operand(Slot(tensor.nbytes, tensor.alignment), tensor.data_type, tensor.dims, tensor.strides)


def _alias(view: View, source: Operand) -> Operand | None:
    at = axes(view.y.dims)
    address = combine(zip(viewed(view, at), source.strides, strict=True), source.offset)
    if not address.is_affine or source.data_type.bits < 8:
        return None
    strides = tuple(sum(address.stride(var) for var in variables([index])) for index in at)
    return Operand(source.slot, source.data_type, view.y.dims, strides, address.constant)


def _follow(node: Node, tensor: Tensor, operands: dict[Tensor, Operand]) -> tuple[int, ...]:
    """The axis order of the input that is most like the tensor, so that one loop order suits both."""
    if isinstance(node, _ROW_MAJOR):
        return row_major(tensor.dims)
    models = [operands[read] for read in node.inputs if read in operands and len(read.dims) == len(tensor.dims)]
    models = [
        model
        for model in models
        if all(
            extent == 1 or (own > 1 and stride)
            for extent, own, stride in zip(tensor.dims, model.dims, model.strides, strict=True)
        )
    ]
    models.sort(key=lambda model: model.dims != tensor.dims)
    return dense(tensor.dims, models[0].strides) if models else row_major(tensor.dims)
