"""The memory-bound nodes as statements."""

from collections.abc import Callable
from typing import Any

from hipserve import graph
from hipserve.engines.contract import Operand, Slot
from hipserve.engines.fusion import packing
from hipserve.engines.fusion.lower import block_scale, custom, indexing, normalization, pointwise, pooling, reduction
from hipserve.engines.fusion.program import Program

LOWERINGS: dict[type[graph.Node], Callable[[Program, Any], None]] = {
    graph.Pointwise: pointwise.pointwise,
    graph.Reduction: reduction.reduction,
    graph.BatchnormInference: normalization.batchnorm_inference,
    graph.BatchnormInferenceVarianceExt: normalization.batchnorm_inference,
    graph.Batchnorm: normalization.batchnorm,
    graph.BatchnormBackward: normalization.batchnorm_backward,
    graph.Layernorm: normalization.layernorm,
    graph.LayernormBackward: normalization.layernorm_backward,
    graph.RMSNorm: normalization.rmsnorm,
    graph.RMSNormBackward: normalization.rmsnorm_backward,
    graph.ResampleFwd: pooling.forward,
    graph.ResampleBwd: pooling.backward,
    graph.BlockScaleDequantize: block_scale.dequantize,
    graph.BlockScaleQuantize: block_scale.quantize,
    graph.View: custom.view,
    graph.Concat: custom.concat,
    graph.Gather: indexing.gather,
    graph.ScatterAdd: indexing.scatter_add,
    graph.Random: custom.random,
}


def unusable_tensor(node: graph.Node) -> str | None:
    """Why generated kernels cannot read or write one of the node's tensors."""
    for tensor in node.inputs + node.outputs:
        if tensor.ragged_offset:
            return f"{tensor} is ragged"
        operand = Operand(Slot(0), tensor.data_type, tensor.dims, tensor.strides)
        if tensor.data_type.bits < 8 and not tensor.virtual and not packing.can_pack(operand):
            return f"{tensor} is packed and its axes interleave; each stride must span the smaller ones"
    return None
