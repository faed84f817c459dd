"""hipDNN operation graphs: tensors, ops, the builder, validation and the encodings."""

from hipserve.graph.data_type import DataType
from hipserve.graph.enums import (
    AttentionImplementation,
    ConvMode,
    DiagonalAlignment,
    MoeGroupedMatmulMode,
    NormFwdPhase,
    PaddingMode,
    PointwiseMode,
    ReductionMode,
    ResampleMode,
)
from hipserve.graph.graph import Graph
from hipserve.graph.limits import GraphLimits
from hipserve.graph.node import Node
from hipserve.graph.ops.attention import Sdpa, SdpaBackward
from hipserve.graph.ops.batchnorm import Batchnorm, BatchnormBackward, BatchnormInference, BatchnormInferenceVarianceExt
from hipserve.graph.ops.block_scale import BlockScaleDequantize, BlockScaleQuantize
from hipserve.graph.ops.convolution import ConvolutionBwd, ConvolutionFwd, ConvolutionWrw
from hipserve.graph.ops.custom import Concat, CustomOp, Gather, Random, ScatterAdd, View
from hipserve.graph.ops.matmul import Matmul, MoeGroupedMatmul, MoeGroupedMatmulBwd
from hipserve.graph.ops.normalization import Layernorm, LayernormBackward, RMSNorm, RMSNormBackward
from hipserve.graph.ops.pointwise import Pointwise
from hipserve.graph.ops.reduction import Reduction
from hipserve.graph.ops.resample import ResampleBwd, ResampleFwd
from hipserve.graph.tensor import Tensor, row_major

__all__ = [
    "AttentionImplementation",
    "Batchnorm",
    "BatchnormBackward",
    "BatchnormInference",
    "BatchnormInferenceVarianceExt",
    "BlockScaleDequantize",
    "BlockScaleQuantize",
    "Concat",
    "ConvMode",
    "ConvolutionBwd",
    "ConvolutionFwd",
    "ConvolutionWrw",
    "CustomOp",
    "DataType",
    "DiagonalAlignment",
    "Gather",
    "Graph",
    "GraphLimits",
    "Layernorm",
    "LayernormBackward",
    "Matmul",
    "MoeGroupedMatmul",
    "MoeGroupedMatmulBwd",
    "MoeGroupedMatmulMode",
    "Node",
    "NormFwdPhase",
    "PaddingMode",
    "Pointwise",
    "PointwiseMode",
    "RMSNorm",
    "RMSNormBackward",
    "Random",
    "Reduction",
    "ReductionMode",
    "ResampleBwd",
    "ResampleFwd",
    "ResampleMode",
    "ScatterAdd",
    "Sdpa",
    "SdpaBackward",
    "Tensor",
    "View",
    "row_major",
]
