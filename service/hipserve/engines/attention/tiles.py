"""Tile sizes for each family of targets, and how they adapt to a problem."""

import math
from collections.abc import Iterator
from dataclasses import replace

from hipserve.engines.attention.arguments import padded
from hipserve.engines.fusion.grids import ceil_div
from hipserve.target import Target
from hipserve_kernels.triton.attention.problem import Problem, Tiling

T = Tiling
# By kernel and by the largest padded head size, for 16-bit operands: queries, keys, warps and stages, best guess first.
# Those with `tma` count only where the problem suits it. Hopper's were timed; AMD's were chosen by their spills.
HOPPER = {
    "forward": {
        64: [T(64, 64, 4, 3), T(128, 32, 4, 3), T(64, 32, 4, 3)],
        128: [T(128, 64, 4, 2, tma=True), T(64, 64, 4, 3, tma=True), T(64, 64, 4, 3), T(128, 64, 8, 3)],
        256: [T(128, 64, 8, 2), T(64, 32, 4, 2)],
    },
    "decode": {128: [T(16, 64, 4, 3), T(16, 128, 4, 2)], 256: [T(16, 64, 4, 2)]},
    "query_gradient": {
        64: [T(64, 64, 4, 3), T(64, 32, 4, 3)],
        128: [T(128, 64, 8, 3, tma=True), T(128, 64, 8, 3), T(64, 64, 4, 2)],
        256: [T(128, 32, 8, 3), T(64, 32, 4, 2)],
    },
    "key_gradients": {
        64: [T(64, 64, 4, 3), T(32, 64, 4, 3), T(16, 64, 4, 3)],
        128: [T(64, 64, 4, 2, tma=True), T(64, 128, 8, 3, tma=True), T(32, 64, 4, 3), T(64, 128, 8, 3)],
        256: [T(32, 128, 8, 3), T(32, 64, 4, 2)],
    },
}
CDNA = {
    "forward": {128: [T(128, 64, 4, 1), T(128, 32, 4, 2), T(64, 64, 4, 1)], 256: [T(64, 32, 4, 1)]},
    "decode": {128: [T(16, 64, 4, 1), T(16, 128, 4, 1)], 256: [T(16, 64, 4, 1)]},
    "query_gradient": {128: [T(128, 32, 4, 1), T(64, 64, 4, 1)], 256: [T(64, 16, 4, 1)]},
    "key_gradients": {
        64: [T(32, 128, 4, 1), T(64, 64, 4, 1)],
        128: [T(32, 64, 4, 1), T(16, 128, 4, 1)],
        256: [T(16, 64, 4, 1)],
    },
}
RDNA = {
    "forward": {
        64: [T(64, 32, 4, 1), T(128, 32, 8, 1)],
        128: [T(64, 16, 4, 1), T(64, 32, 4, 1)],
        256: [T(32, 32, 8, 1)],
    },
    "decode": {128: [T(16, 64, 4, 1)], 256: [T(16, 32, 4, 1)]},
    "query_gradient": {64: [T(64, 32, 4, 1)], 256: [T(32, 16, 8, 1), T(64, 16, 4, 1)]},
    "key_gradients": {64: [T(16, 64, 4, 1)], 256: [T(16, 32, 8, 1), T(32, 32, 4, 1)]},
}
# Float32 products take twice the memory. On the matrix cores they are TF32, or float64 with twice the registers.
FLOAT32 = {64: [T(32, 32, 4, 2)], 256: [T(16, 16, 4, 1), T(32, 32, 8, 1)]}
FLOAT32_ON_CORES = {128: [T(32, 32, 4, 2), T(64, 32, 4, 2)], 256: [T(16, 32, 4, 1), T(16, 16, 4, 1)]}
BIAS_GRADIENT = {64: [T(64, 64, 4, 1)], 256: [T(32, 32, 4, 1)]}

FEW_ROWS = 32
SHORT = 512  # queries and keys, below which padding and masks favour the smallest tile
CACHED_BYTES = 16 << 20  # of keys and values, for the heads that run together
LEAST_TMA_ROWS = 2048
LEAST_SPLIT_TILES = 4
MOST_SPLITS = 64


def choices(kernel: str, problem: Problem, target: Target) -> list[Tiling]:
    """No larger than the problem."""
    pack = 1
    if kernel in ("forward", "query_gradient") and not problem.block_mask:
        pack = math.gcd(problem.heads // problem.k.heads, problem.heads // problem.v.heads)
    rows = problem.queries * pack
    if problem.operand_type == "fp32":
        table = FLOAT32 if problem.precision == "ieee" else FLOAT32_ON_CORES
    elif kernel == "bias_gradient":
        table = BIAS_GRADIENT
    else:
        family = HOPPER if target.backend != "hip" else CDNA if target.warp_size == 64 else RDNA
        table = family["decode" if kernel == "forward" and rows <= FEW_ROWS else kernel]
    size = max(problem.k.padded_columns, problem.v.padded_columns)
    fitted = []
    for tiling in next(tilings for largest, tilings in table.items() if size <= largest):
        if tiling.tma and not _suits_tma(kernel, problem, target):
            continue
        takes_all = rows <= FEW_ROWS and problem.operand_type != "fp32"
        queries = padded(rows) if takes_all else min(tiling.queries, padded(rows))
        keys = min(tiling.keys, padded(problem.keys))
        warps = tiling.warps if queries * keys >= tiling.queries * tiling.keys else 4
        fitted.append(replace(tiling, queries=queries, keys=keys, warps=warps, pack=pack))
    if max(problem.queries, problem.keys) < SHORT and target.backend != "hip":
        fitted.sort(key=lambda tiling: tiling.queries * tiling.keys)
    return list(dict.fromkeys(fitted))


def _suits_tma(kernel: str, problem: Problem, target: Target) -> bool:
    """Each program first makes its descriptors, so the loop must be long. Those tiles have no registers to spare."""
    streamed = (problem.q, problem.do) if kernel == "key_gradients" else (problem.k, problem.v)
    return (
        target.name in ("sm_90", "interpreter")
        and not (problem.attn_mask or problem.alibi_heads or problem.block_mask or problem.drops or problem.weight_type)
        and all(
            each and each.tma and not (each.pages or each.offsets) and each.rows >= LEAST_TMA_ROWS for each in streamed
        )
    )


def query_tiles(problem: Problem, tiling: Tiling) -> int:
    return problem.batches * problem.heads // tiling.pack * ceil_div(problem.queries * tiling.pack, tiling.queries)


def in_turns(tiling: Tiling, problem: Problem, units: int) -> Tiling:
    """Let heads run together where their tiles differ in weight."""
    if problem.right is None and problem.left is None:
        return tiling
    fitting = CACHED_BYTES // (2 * problem.keys * (problem.k.columns + problem.v.columns))
    return replace(tiling, together=max(n for n in range(1, min(max(fitting, 1), 64) + 1) if units % n == 0))


def with_splits(tiling: Tiling, problem: Problem, target: Target) -> Iterator[Tiling]:
    """Split the keys where the tiles of queries alone would leave processors idle."""
    seen = problem.keys
    if problem.left is not None and problem.right is not None:
        seen = min(seen, problem.left + problem.right + tiling.queries)
    most = 1 if problem.amax_s else min(max(seen // (LEAST_SPLIT_TILES * tiling.keys), 1), MOST_SPLITS)
    tiles = query_tiles(problem, tiling)
    for splits in dict.fromkeys(min(max(waves * target.processors // tiles, 1), most) for waves in (2, 8, 0)):
        yield replace(tiling, splits=splits)
