"""Attention with every feature, on whole score matrices, in PyTorch."""

import math

import numpy as np
import torch

from tests.numpy.scalars import convert, philox


def attention(node, load, q, k, v, do=None, attn_mask=None, **arrays):
    def lengths(tensor):
        if not tensor.ragged_offset:
            return torch.full((tensor.dims[0], 1, 1, 1), tensor.dims[2])
        return load(tensor.ragged_offset).diff(dim=0) * tensor.ragged_offset_multiplier // tensor.strides[2]

    arrays = {"seq_len_q": lengths(node.q), "seq_len_kv": lengths(node.k)} | arrays
    if do is None:
        return forward(node, q, k, v, attn_mask, **arrays)
    primals = [array.requires_grad_() for array in (q, k, v, attn_mask) if array is not None]
    results = forward(node, q, k, v, attn_mask, **arrays)
    # The node is given a rounded o. That shifts each row's gradient by a multiple of the gradient of its statistics.
    rounding = (do * (results["o"].detach() - arrays["o"])).sum(-1, keepdim=True)
    assert torch.allclose(results["o"] * (results["sum_exp"] > 0), arrays["o"] * (results["sum_exp"] > 0), 0.01, 1e-6)
    loss = (results["o"] * do).sum() + (results["sum_exp"].clamp(min=0.5).log() * rounding).sum()
    gradients = torch.autograd.grad(loss, primals)
    return dict(zip(["dq", "dk", "dv", "dbias"], gradients, strict=False))


def slopes(heads):
    """As the ALiBi paper's code builds them."""
    if math.log2(heads).is_integer():
        return [2 ** (-8 * (head + 1) / heads) for head in range(heads)]
    base = 2 ** math.floor(math.log2(heads))
    return slopes(base) + slopes(2 * base)[::2][: heads - base]


def visible(node, i, j, seq_len_q, seq_len_kv, block_mask):
    seen = (i < seq_len_q) & (j < seq_len_kv)
    bottom_right = node.causal_mask_bottom_right or node.diagonal_alignment.name == "BOTTOM_RIGHT"
    diagonal = i + (seq_len_kv - seq_len_q if bottom_right else 0)
    if node.causal_mask or node.causal_mask_bottom_right:
        seen = seen & (j <= diagonal)
    if node.left_bound not in (None, -1):
        seen = seen & (j >= diagonal - node.left_bound)
    if node.right_bound not in (None, -1):
        seen = seen & (j <= diagonal + node.right_bound)
    if block_mask is not None:
        bits = torch.from_numpy(np.unpackbits(block_mask.byte().numpy(), -1, bitorder="little"))
        seen = seen & bits.bool()[:, :, i // 128, j // 128]
    return seen


def drawn(node, seed, offset):
    batch, head, i, j = np.indices(node.score_dims, np.uint64)
    words = philox(seed + offset // 2**32, j // 4, i, batch * node.q.dims[1] + head, offset % 2**32)
    return torch.from_numpy(np.choose((j % 4).astype(int), words) // 256 / 2**24 >= node.dropout_probability).double()


def forward(node, q, k, v, bias, seq_len_q, seq_len_kv, **arrays):
    def factor(name):
        return arrays[name].item() if name in arrays else 1

    def per_head(array, name):
        if name in arrays:
            array = array[arrays[name][:, 0, :, 0]].transpose(1, 2).flatten(2, 3)[:, :, :keys]
        return array.repeat_interleave(heads // array.shape[1], 1)

    _, heads, queries, keys = node.score_dims
    k, v = per_head(k, "page_table_k") * factor("descale_k"), per_head(v, "page_table_v") * factor("descale_v")
    scale = factor("scale") if node.scale else node.attn_scale_value or q.shape[3] ** -0.5
    scores = scale * factor("descale_q") * q @ k.mT + (0 if bias is None else bias)
    i, j = torch.arange(queries)[:, None], torch.arange(keys)
    if node.alibi_mask:
        scores = scores + (j - i) * torch.tensor(slopes(heads), dtype=q.dtype)[:, None, None]
    scores = scores.masked_fill(~visible(node, i, j, seq_len_q, seq_len_kv, arrays.get("block_mask")), -math.inf)
    sink = arrays.get("sink_token", torch.tensor(-math.inf)).expand(*scores.shape[:3], 1)
    logits = torch.cat([scores, sink.masked_fill(i >= seq_len_q, -math.inf)], -1)
    peak = logits.amax(-1, keepdim=True).detach()
    empty = peak == -math.inf
    weights = torch.softmax(logits.masked_fill(empty, 0), -1).masked_fill(empty, 0)[..., :-1]
    total = (logits - peak.masked_fill(empty, 0)).exp().sum(-1, keepdim=True)
    results = {"stats": logits.logsumexp(-1), "max": peak, "sum_exp": total}
    if node.dropout_probability:
        results["rng_dump"] = drawn(node, factor("seed"), factor("offset"))
        weights = weights * results["rng_dump"] / (1 - node.dropout_probability)
    weights = weights * arrays.get("dropout_mask", 1) * factor("dropout_scale")
    if node.q.data_type.bits == 8:
        results["amax_s"] = (weights * total).max()
        rounded = convert((weights * total * factor("scale_s")).numpy(), node.q.data_type).astype(np.float64)
        weights = torch.from_numpy(rounded) * factor("descale_s") / total.masked_fill(empty, 1)
    o = weights @ v
    return results | {"o": o * factor("scale_o"), "amax_o": o.abs().max()}
