"""Attention, beside PyTorch's flash and cuDNN kernels, and FlexAttention where those have no such mask."""

import functools
import itertools

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.kernels.case import case

BACKENDS = {"flash": SDPBackend.FLASH_ATTENTION, "cudnn": SDPBackend.CUDNN_ATTENTION}


def with_gradients(forward, q, k, v, do=None):
    if do is None:
        return [forward(q, k, v)]
    q, k, v = (each.detach().requires_grad_() for each in (q, k, v))
    o = forward(q, k, v)
    return [o.detach(), *torch.autograd.grad(o, (q, k, v), do)]


def by_the_formula(visible, *tensors):
    """One key head at a time, since every score at once would not fit in float64."""
    q, k = tensors[:2]
    hidden = ~visible(torch.arange(q.shape[2], device=q.device)[:, None], torch.arange(k.shape[2], device=q.device))

    def forward(q, k, v):
        return (q @ k.mT * q.shape[-1] ** -0.5).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    groups = [each.reshape(k.shape[0] * k.shape[1], -1, *each.shape[2:]) for each in tensors]
    results = itertools.starmap(functools.partial(with_gradients, forward), zip(*groups, strict=True))
    return [torch.stack(parts) for parts in zip(*results, strict=True)]


def attention(name, dims, keys=None, key_heads=None, causal=False, window=None, backward=False):
    batch, heads, queries, size = dims
    keys, key_heads = keys or queries, key_heads or heads

    def visible(i, j):
        return (j <= i) & (j >= i - (window or keys)) if causal else j >= 0

    def builtin(backend, q, k, v):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=key_heads < heads)

    @functools.cache
    def flex():
        mask = create_block_mask(lambda b, h, i, j: visible(i, j), None, None, queries, keys)
        return functools.partial(torch.compile(flex_attention, dynamic=False), block_mask=mask, enable_gqa=True)

    @case("attention", name)
    def _(c):
        q, k, v = c.input(dims), *(c.input((batch, key_heads, keys, size)) for _ in "kv")
        band = {"causal_mask": causal, "left_bound": window}
        o, stats = c.graph.sdpa(q, k, v, generate_stats=backward, **band)
        c.output(o, *(c.graph.sdpa_backward(q, k, v, o, c.input(dims), stats, **band) if backward else ()))
        forwards = {peer: functools.partial(builtin, backend) for peer, backend in BACKENDS.items()}
        if window:
            forwards = {"flex": lambda *tensors: flex()(*tensors)}
        c.peers = {peer: functools.partial(with_gradients, forward) for peer, forward in forwards.items()}
        c.reference = functools.partial(by_the_formula, visible)
        scores = sum(min(i, window or keys) + 1 for i in range(queries)) if causal else queries * keys
        c.operations = (14 if backward else 4) * batch * heads * scores * size


attention("attention-causal", (4, 32, 4096, 128), causal=True)
attention("attention-causal-both", (4, 32, 4096, 128), causal=True, backward=True)
attention("attention-short", (128, 12, 197, 64))
attention("attention-window", (1, 32, 8192, 128), key_heads=8, causal=True, window=1024)
attention("attention-decode", (32, 32, 1, 128), keys=8192, key_heads=8)
