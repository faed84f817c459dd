"""Functions that are replaced above autograd, where the ops that PyTorch picks for a CPU would make a poor graph."""

import inspect
import math
import types
from collections.abc import Callable
from typing import Any

import torch
from torch._decomp import decomposition_table
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from hipserve.torch.lowering.resizing import REFLECTION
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


def instance_norm(input: Tensor, *, weight: Tensor | None, bias: Tensor | None, eps: float, **others: Any) -> Tensor:
    """PyTorch merges the batch with the channels, which transposes an image that lies channels last."""
    if others["running_mean"] is None and others["use_input_stats"] and input.shape[2:].numel() > 1:
        return functional.group_norm(input, input.shape[1], weight, bias, eps)
    return _body_of(functional.instance_norm)(input, weight=weight, bias=bias, eps=eps, **others)


def grid_sampler(image: Tensor, grid: Tensor, *settings: Any) -> Tensor:
    """Its gradient has no decomposition, so autograd differentiates that of the op itself."""
    if image.ndim != 4 or settings[1] == REFLECTION:
        return torch.ops.aten.grid_sampler(image, grid, *settings)
    dtype = wide(image.dtype)
    sampled = decomposition_table[torch.ops.aten.grid_sampler_2d.default](image.to(dtype), grid.to(dtype), *settings)
    return sampled if torch.is_autocast_enabled("cpu") else sampled.to(image.dtype)


def weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    """The gradient of PyTorch's fused op has no decomposition."""
    return v * (g / torch.norm_except_dim(v, 2, dim))


def cross_entropy(
    input: Tensor, target: Tensor, *, ignore_index: int, reduction: str, label_smoothing: float, **others: Any
) -> Tensor:
    """PyTorch's own would store the log-probabilities and a one-hot gradient, each a float for every logit."""
    target = target.long() if target.dtype is torch.uint8 else target
    fits = input.ndim > 1 and target.shape == input[:, 0].shape and target.dtype is torch.int64
    is_valid = input.is_floating_point() and reduction in ("none", "sum", "mean") and 0 <= label_smoothing <= 1
    if not (fits and is_valid) or any(each is not None for each in others.values()):
        options = {"ignore_index": ignore_index, "reduction": reduction, "label_smoothing": label_smoothing}
        return _body_of(functional.cross_entropy)(input, target, **options, **others)
    logits, counts = input.to(wide(input.dtype)), target != ignore_index
    largest = logits.detach().amax(1, keepdim=True)
    scores = logits.gather(1, target.where(counts, 0)[:, None]) - largest
    if label_smoothing:
        scores = scores * (1 - label_smoothing) + (logits - largest).mean(1, keepdim=True) * label_smoothing
    losses = ((logits - largest).exp().sum(1).log() - scores[:, 0]).where(counts, 0)
    loss = losses if reduction == "none" else losses.sum() if reduction == "sum" else losses.sum() / counts.sum()
    return loss if torch.is_autocast_enabled("cpu") else loss.to(input.dtype)


def embedding_bag(input: Tensor, weight: Tensor, **given: Any) -> Tensor:
    """PyTorch's op has no decomposition."""
    offsets, padding, factors = given["offsets"], given["padding_idx"], given["per_sample_weights"]
    is_mean = given["mode"] == "mean" and factors is None
    fits = input.ndim == (2 if offsets is None else 1) and (factors is None or factors.shape == input.shape)
    if not (fits and (is_mean or given["mode"] == "sum")):
        return _body_of(functional.embedding_bag)(input, weight, **given)

    def total(terms: Tensor) -> Tensor:
        if offsets is None:
            return terms.sum(1)
        in_order = (offsets <= torch.cat([offsets[1:], offsets.new_full([1], len(input))])).all()
        bags = torch.bucketize(torch.arange(len(input)), offsets, right=True).where(in_order, 0) - 1  # -1 is refused
        sums = terms.new_zeros(len(offsets), terms.shape[1]).index_add(0, bags, terms)
        return sums[:-1] if given["include_last_offset"] else sums

    options = {name: given[name] for name in ("max_norm", "norm_type", "scale_grad_by_freq", "sparse")}
    rows = functional.embedding(input, weight, padding, **options)
    counts = (input != (-1 if padding is None else padding % len(weight)))[..., None]
    sums = total((rows if factors is None else rows * factors[..., None]).where(counts, 0))
    return sums / total(counts.to(sums.dtype)).clamp(min=1) if is_mean else sums


_UNUSUAL = ("bias_k", "add_zero_attn", "key_padding_mask", "need_weights", "attn_mask", "static_k", "static_v")


def multi_head_attention(*args: Any, **kwargs: Any) -> Any:
    """Plain self-attention keeps the batch outermost, which saves PyTorch's four transposing copies."""
    bound = inspect.signature(functional.multi_head_attention_forward).bind(*args, **kwargs)
    bound.apply_defaults()
    given = types.SimpleNamespace(**bound.arguments)
    is_usual = all(bound.arguments[name] is None or bound.arguments[name] is False for name in _UNUSUAL)
    is_plain = given.query is given.key is given.value and not (given.use_separate_proj_weight or given.is_causal)
    if not (is_usual and is_plain and given.query.ndim == 3 and given.query.transpose(0, 1).is_contiguous()):
        return _body_of(functional.multi_head_attention_forward)(*args, **kwargs)
    packed = functional.linear(given.query.transpose(0, 1), given.in_proj_weight, given.in_proj_bias)
    q, k, v = (part.unflatten(2, (given.num_heads, -1)).transpose(1, 2) for part in packed.chunk(3, 2))
    heads = attention(q, k, v, dropout_p=given.dropout_p if given.training else 0.0).transpose(1, 2).flatten(2)
    return functional.linear(heads, given.out_proj_weight, given.out_proj_bias).transpose(0, 1), None


def _body_of(function: Any) -> Callable[..., Any]:
    """A copy that runs its body under the mode. The original hands itself to the mode, which then sees no more."""
    names = function.__globals__ | dict.fromkeys(
        ["has_torch_function", "has_torch_function_variadic"], lambda *_: False
    )
    body = types.FunctionType(function.__code__, names, function.__name__, function.__defaults__)
    body.__kwdefaults__ = function.__kwdefaults__
    return body


_SUBSTITUTES: dict[Any, Callable[..., Any]] = {
    functional.scaled_dot_product_attention: attention,
    functional.dropout: dropout,
    functional.grid_sample: _body_of(functional.grid_sample),
    torch.grid_sampler: grid_sampler,
    functional.instance_norm: instance_norm,
    functional.cross_entropy: cross_entropy,
    functional.embedding_bag: embedding_bag,
    functional.rms_norm: rms_norm,
    torch._weight_norm: weight_norm,
    functional.multi_head_attention_forward: multi_head_attention,
    torch.autograd.grad: _body_of(torch.autograd.grad),  # activation checkpointing runs layers again in there
}


class Substitutes(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function not in _SUBSTITUTES:
            return function(*args, **(kwargs or {}))
        with self:
            return _SUBSTITUTES[function](*args, **(kwargs or {}))
