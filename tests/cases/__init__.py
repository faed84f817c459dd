"""Seeded random graphs, one module for each family of ops.

`FAMILIES[name](seed)` gives a validated graph and its inputs. Consecutive seeds go through a family's modes or node
types in turn. Every generator also takes `data_type`, to fix the type of the main tensors.
"""

from tests.cases import attention, conv, custom, matmul, moe, norms, pointwise, pooling, quantize, reduction

FAMILIES = {
    "pointwise": pointwise.pointwise,
    "integer_pointwise": pointwise.integer_pointwise,
    "conversion": pointwise.conversion,
    "reduction": reduction.reduction,
    "integer_reduction": reduction.integer_reduction,
    "norms": norms.norms,
    "pooling": pooling.pooling,
    "quantize": quantize.quantize,
    "custom": custom.custom,
    "conv": conv.conv,
    "matmul": matmul.matmul,
    "moe": moe.moe,
    "attention": attention.attention,
    "attention_backward": attention.attention_backward,
}
