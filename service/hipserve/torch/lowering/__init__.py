"""The graph nodes of each PyTorch op. An op that is not here goes through PyTorch's own decomposition."""

from hipserve.torch.lowering import (
    attention,
    contraction,
    creation,
    indexing,
    normalization,
    ordering,
    pointwise,
    pooling,
    reduction,
    resizing,
)
from hipserve.torch.lowering.table import LOWERINGS, Call, Refusal

__all__ = [
    "LOWERINGS",
    "Call",
    "Refusal",
    "attention",
    "contraction",
    "creation",
    "indexing",
    "normalization",
    "ordering",
    "pointwise",
    "pooling",
    "reduction",
    "resizing",
]
