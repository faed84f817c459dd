"""Functions that are replaced above autograd, because PyTorch would take them apart for a CPU."""

import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hipserve.torch.values import wide

Tensor = torch.Tensor


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    if torch.is_autocast_enabled("cpu") and query.dtype is not torch.float64:
        query, key, value = (each.to(torch.get_autocast_dtype("cpu")) for each in (query, key, value))
    rank = max(query.ndim, key.ndim, value.ndim)
    operands = [each[(None,) * (max(rank, 4) - each.ndim)] for each in (query, key, value)]
    batch = torch.broadcast_shapes(*(each.shape[:-3] for each in operands))
    if not enable_gqa:
        (heads,) = torch.broadcast_shapes(*(each.shape[-3:-2] for each in operands))
        operands[0] = operands[0].expand(*operands[0].shape[:-3], heads, -1, -1)
    q, k, v = (each.expand(*batch, -1, -1, -1).flatten(0, -4) for each in operands)
    if attn_mask is not None and rank > 4:
        attn_mask = attn_mask[(None,) * (rank - attn_mask.ndim)].expand(*batch, -1, -1, -1).flatten(0, -4)
    o = torch.ops.hipserve.attention(q, k, v, attn_mask, dropout_p, is_causal, scale)[0]
    return o.view((*batch, *o.shape[1:])[-rank:])


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """The gradient then keeps a boolean mask, and not a tensor of factors."""
    if not 0 <= p <= 1:
        raise ValueError(f"the dropout probability is {p}; it must be from 0 to 1")
    if not (training and p):
        return input
    dropped = torch.native_dropout(input, p, True)[0]
    return input.copy_(dropped) if inplace else dropped


def rms_norm(input: Tensor, normalized_shape: Any, weight: Tensor | None = None, eps: float | None = None) -> Tensor:
    rows = input.flatten(-len(normalized_shape)).reshape(-1, math.prod(normalized_shape))
    scale = input.new_ones(normalized_shape) if weight is None else weight
    eps = torch.finfo(wide(input.dtype)).eps if eps is None else eps
    return torch.ops.hipserve.rms_norm(rows, scale.reshape(1, -1), eps)[0].view(input.shape)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The gradient of PyTorch's fused op has no decomposition."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


_UNUSUAL = ("bias_k", "add_zero_attn", "key_padding_mask", "need_weights", "attn_mask", "static_k", "static_v")


def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Plain self-attention keeps the batch outermost, which saves PyTorch's four transposing copies."""
    bound = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs)
    bound.apply_defaults()
    given = types.SimpleNamespace(**bound.arguments)
    is_usual = all(bound.arguments[name] is None or bound.arguments[name] is False for name in _UNUSUAL)
    is_plain = given.query is given.key is given.value and not (given.use_separate_proj_weight or given.is_causal)
    if not (is_usual and is_plain and given.query.ndim == 3 and given.query.transpose(0, 1).is_contiguous()):
        return _entered(functional.multi_head_attention_forward)(*args, **kwargs)
    packed = functional.linear(given.query.transpose(0, 1), given.in_proj_weight, given.in_proj_bias)
    q, k, v = (part.unflatten(2, (given.num_heads, -1)).transpose(1, 2) for part in packed.chunk(3, 2))
    heads = attention(q, k, v, dropout_p=given.dropout_p if given.training else 0.0).transpose(1, 2).flatten(2)
    return functional.linear(heads, given.out_proj_weight, given.out_proj_bias).transpose(0, 1), None


def _entered(function: Any) -> Callable[..., Any]:
    """A copy that runs its body under the mode. The original hands itself to the mode, which then sees no more."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    functional.scaled_dot_product_attention: attention,
    functional.dropout: dropout,
    functional.rms_norm: rms_norm,
    torch._weight_norm: weight_norm,
    functional.multi_head_attention_forward: multi_head_attention,
    torch.autograd.grad: _entered(torch.autograd.grad),  # activation checkpointing runs layers again in there
}


class Substitutes(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _SUBSTITUTES:
            return function(*args, **(kwargs or {}))
        with self:
            return _SUBSTITUTES[function](*args, **(kwargs or {}))
