"""Attention, as an op of our own: PyTorch's CPU kernels decompose it whenever it has dropout."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import torch

from hipserve.graph import Pointwise, Sdpa, SdpaBackward
from hipserve.torch.lowering.table import Call, lowers
from hipserve.torch.values import Constant, Value, compact, constant, full, made_by, node, where, wide

_SETTINGS = "float dropout, bool causal, float? scale"
torch.library.define(
    "hipserve::attention", f"(Tensor q, Tensor k, Tensor v, Tensor? mask, {_SETTINGS}) -> (Tensor, Tensor, Tensor)"
)
torch.library.define(
    "hipserve::attention_backward",
    "(Tensor do, Tensor q, Tensor k, Tensor v, Tensor? mask, Tensor o, Tensor stats, Tensor seed, "
    f"{_SETTINGS}, bool learns_mask) -> (Tensor, Tensor, Tensor, Tensor?)",
)


@torch.library.register_fake("hipserve::attention")
def _results(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, *_: Any) -> tuple[torch.Tensor, ...]:
    """The output is laid out as PyTorch's fused kernels have it, which models rely on."""
    batch, heads, queries = q.shape[:3]
    o = q.new_empty(batch, queries, heads, v.shape[3]).transpose(1, 2)
    return o, q.new_empty(batch, heads, queries, 1, dtype=wide(q.dtype)), q.new_empty((), dtype=torch.int64)


@torch.library.register_fake("hipserve::attention_backward")
def _gradients(do: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, mask: Any, *rest: Any) -> Any:
    return *map(torch.empty_like, (q, k, v)), torch.empty_like(mask) if rest[-1] else None


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
    ctx.save_for_backward(*inputs[:4], *output)
    ctx.settings = inputs[4:]


def _differentiate(ctx: Any, do: torch.Tensor, *_: Any) -> tuple[Any, ...]:
    learns_mask = ctx.needs_input_grad[3]
    return *torch.ops.hipserve.attention_backward(do, *ctx.saved_tensors, *ctx.settings, learns_mask), None, None, None


torch.library.register_autograd("hipserve::attention", _differentiate, setup_context=_save)


def _factors(mask: Value) -> list[Value]:
    mask = compact(mask)
    fields = made_by(mask, Pointwise, operation="LOGICAL_AND")
    return _factors(fields["in_0"]) + _factors(fields["in_1"]) if fields else [mask]


def _masking(mask: Value | None, causal: bool, q: Value, k: Value) -> dict[str, Any]:
    """Finds the causal part of a mask again, as kernels skip what it hides. Traced models spell it as a tensor."""
    if mask is None:
        return {"causal_mask": causal}
    if isinstance(mask, Constant) and mask.dtype is not torch.bool:
        data = mask.varying.data
        mask = constant(data == 0) if ((data == 0) | (data == -math.inf)).all() else mask
    if mask.dtype is not torch.bool:
        return {"causal_mask": causal, "attn_mask": compact(mask)}
    past, others = torch.ones(q.dims[2], k.dims[2], dtype=torch.bool).tril(), []
    for factor in _factors(mask):
        if isinstance(factor, Constant):
            causal = causal or not (factor.data.bool() & ~past).any()
            if (factor.data.bool() | (~past & causal)).all():
                continue
        others.append(factor)
    bias = compact(where(functools.reduce(operator.and_, others), 0.0, -math.inf, q.dtype)) if others else None
    return {"causal_mask": causal, "attn_mask": bias}


def _settings(seed: Value, dropout: float, scale: float | None) -> dict[str, Any]:
    random = {"dropout_probability": dropout, "seed": seed, "offset": full((), 0, torch.int64)} if dropout else {}
    return {"attn_scale_value": scale, **random}


@lowers("hipserve::attention")
def attention(
    call: Call, q: Value, k: Value, v: Value, mask: Value | None, dropout: float, causal: bool, scale: float | None
) -> Sequence[Value]:
    seed = call.seed() if dropout else full((), 0, torch.int64)
    outputs = {"o": call.shape, "stats": (tuple(call.out[1].shape), call.out[1].dtype)}
    return *node(Sdpa, outputs, q=q, k=k, v=v, **_masking(mask, causal, q, k), **_settings(seed, dropout, scale)), seed


@lowers("hipserve::attention_backward")
def attention_backward(
    call: Call,
    do: Value,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None,
    o: Value,
    stats: Value,
    seed: Value,
    dropout: float,
    causal: bool,
    scale: float | None,
    learns_mask: bool,
) -> Sequence[Value | None]:
    outputs = {"dq": (q.dims, q.dtype), "dk": (k.dims, k.dtype), "dv": (v.dims, v.dtype)}
    fields = _masking(mask, causal, q, k) | _settings(seed, dropout, scale)
    if mask and learns_mask:
        outputs["dbias"], fields["attn_mask"] = (mask.dims, mask.dtype), mask
    return [*node(SdpaBackward, outputs, q=q, k=k, v=v, o=o, do=do, stats=stats, **fields), None][:4]
