"""Scaled dot-product attention, both ways, a few rows of scores at a time."""

from typing import Any

import numpy as np
from numpy import ndarray

from hipserve_kernels.numpy.chunks import chunks, fold, part, scalar, store
from hipserve_kernels.numpy.convert import convert, is_float
from hipserve_kernels.numpy.scores import LARGEST, Scores, grouped, times


def per_query(array: ndarray) -> ndarray:
    """Older graphs leave out the last axis of [batch, head, query, 1]."""
    return array if array.ndim == 4 else array[..., None]


def finite(peak: ndarray) -> ndarray:
    """What to subtract from a row of scores. With nothing visible it must leave them at minus infinity."""
    return np.where(peak == -np.inf, 0, peak)


def forward(o: ndarray, **fields: Any) -> None:
    scores = Scores(**fields)
    dtype, narrow = scores.dtype, scores.q.dtype
    rounds = narrow.itemsize == 1 and is_float(narrow)
    scale_s, descale_s, descale_v, scale_o = (
        scalar(fields.get(name)) for name in ("scale_s", "descale_s", "descale_v", "scale_o")
    )
    amax = {name: np.zeros((), dtype) for name in ("amax_s", "amax_o") if name in fields}
    for heads, tiles in scores.heads():
        k, v = scores.keys("k", heads), scores.keys("v", heads)
        for tile in tiles:
            weights = scores.compute(scores.queries(scores.q, tile), k, tile)
            peak, sink = weights.max(-1, keepdims=True, initial=-np.inf), np.array(-np.inf, dtype)
            if "sink_token" in fields:
                exists = np.arange(tile[2].start, tile[2].stop)[:, None] < scores.q_lengths[tile[0]]
                sink = np.where(exists, convert(part(fields["sink_token"], tile), dtype), -np.inf)
                peak = np.maximum(peak, sink)
            weights -= (shift := finite(peak))
            np.exp(weights, out=weights)
            total = (weights @ np.ones(weights.shape[-1], dtype))[..., None] + np.exp(sink - shift)
            if scores.drops:
                weights *= scores.keep(tile)
                weights *= scores.dropout_scale
            if "amax_s" in amax:
                amax["amax_s"] = np.maximum(amax["amax_s"], weights.max(initial=0))
            if rounds:
                weights = convert(convert(weights * scale_s, narrow), dtype)
            factor = (1 if rounds else scale_s) * descale_s * descale_v
            result = times(weights, v[:, :, tile[3]]) * np.where(total == 0, 0, factor / total)
            if "amax_o" in amax:
                amax["amax_o"] = np.maximum(amax["amax_o"], np.abs(result).max())
            store(o[tile[:3]], result * scale_o)
            for name, values in (("stats", peak + np.log(total)), ("max", peak), ("sum_exp", total)):
                if name in fields:
                    store(per_query(fields[name])[tile[:3]], values)
    for name, value in amax.items():
        store(fields[name], value)
    if "rng_dump" in fields:
        for tile in chunks(scores.dims, LARGEST):
            store(fields["rng_dump"][tile], scores.keep(tile))


def backward(
    o: ndarray,
    do: ndarray,
    stats: ndarray,
    dq: ndarray,
    dk: ndarray,
    dv: ndarray,
    dbias: ndarray | None = None,
    **fields: Any,
) -> None:
    scores = Scores(**fields)
    bias_sums = None if dbias is None else np.zeros(dbias.shape, scores.dtype)
    for heads, tiles in scores.heads():
        k, v = scores.keys("k", heads), scores.keys("v", heads)
        dk_out, dv_out = dk[scores.shared(dk, heads)], dv[scores.shared(dv, heads)]
        dk_sums, dv_sums = np.zeros(dk_out.shape, scores.dtype), np.zeros(dv_out.shape, scores.dtype)
        for tile in tiles:
            q, out, dout, log_total = (scores.queries(array, tile) for array in (scores.q, o, do, per_query(stats)))
            weights = scores.compute(q, k, tile)
            weights -= np.where(log_total == -np.inf, np.inf, log_total)
            np.exp(weights, out=weights)
            dscores, dropped = times(dout, v[:, :, tile[3]].mT), weights
            if scores.drops:
                keep = scores.keep(tile) * scores.dtype.type(scores.dropout_scale)
                dscores *= keep
                dropped = weights * keep
            dscores -= np.vecdot(dout, out)[..., None]
            dscores *= weights
            store(dq[tile[:3]], times(dscores, k[:, :, tile[3]]) * scores.scale)
            dk_sums[:, :, tile[3]] += grouped(dscores, k.shape[1]).mT @ grouped(q, k.shape[1])
            dv_sums[:, :, tile[3]] += grouped(dropped, v.shape[1]).mT @ grouped(dout, v.shape[1])
            if bias_sums is not None:
                fold(np.add, dscores, scores.window(bias_sums, tile))
        store(dk_out, dk_sums * scores.scale)
        store(dv_out, dv_sums)
    if dbias is not None:
        store(dbias, bias_sums)
