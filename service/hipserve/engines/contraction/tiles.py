"""A model of each target's matrix cores, which ranks the ways to tile a product."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from hipserve.engines.fusion.grids import ceil_div, power_of_two
from hipserve.engines.fusion.statement import Tiles
from hipserve.engines.precision import Precision
from hipserve.target import Target


@dataclass(frozen=True)
class Shape:
    tiles: Tiles  # for 16-bit factors
    efficiency: float  # of the main loop, against the peak rate
    resident: int  # programs on one processor, which hide each other's start and end


@dataclass(frozen=True)
class Machine:
    rate: float  # 16-bit operations of one processor in a microsecond
    float32_rate: float
    bandwidth: float  # bytes of one processor in a microsecond
    shapes: tuple[Shape, ...]


def _shapes(*rows: tuple[int, int, int, int, int, float, int]) -> tuple[Shape, ...]:
    return tuple(Shape(Tiles(*row[:5]), *row[5:]) for row in rows)


# rows, columns, depth, warps, stages, efficiency, resident. Hopper's are fitted to the layers of the kernel benchmark.
HOPPER = Machine(
    6.4e6,
    0.4e6,
    23e3,
    _shapes(
        (128, 256, 64, 8, 4, 1.00, 1),
        (256, 128, 64, 8, 4, 0.85, 1),
        (128, 128, 64, 4, 3, 0.83, 2),
        (128, 128, 64, 8, 3, 0.79, 2),
        (256, 64, 64, 4, 4, 0.65, 1),
        (256, 64, 32, 4, 4, 0.55, 2),
        (128, 64, 64, 4, 3, 0.58, 3),
        (64, 128, 64, 4, 3, 0.62, 3),
        (64, 256, 64, 4, 4, 0.72, 1),
        (64, 256, 64, 4, 2, 0.655, 2),
        (64, 64, 64, 4, 4, 0.45, 3),
        (64, 64, 128, 4, 4, 0.38, 1),
        (128, 32, 64, 4, 4, 0.31, 2),
        (64, 32, 64, 4, 5, 0.27, 3),
        (128, 16, 64, 4, 4, 0.16, 3),
        (32, 64, 128, 4, 4, 0.15, 2),
        (16, 64, 256, 4, 4, 0.10, 1),
        (16, 128, 128, 4, 4, 0.12, 1),
        (16, 32, 256, 4, 4, 0.07, 2),
    ),
)
# The AMD rates are from data sheets, and their efficiencies follow from the bytes that a tile loads.
CDNA = Machine(
    4.3e6,
    0.5e6,
    14e3,
    _shapes(
        (256, 128, 64, 8, 2, 0.60, 1),
        (128, 256, 64, 8, 2, 0.60, 1),
        (128, 128, 64, 8, 2, 0.50, 2),
        (128, 64, 64, 4, 2, 0.38, 2),
        (64, 128, 64, 4, 2, 0.38, 2),
        (64, 64, 64, 4, 2, 0.30, 4),
        (128, 16, 64, 4, 2, 0.12, 3),
        (32, 64, 128, 4, 2, 0.18, 2),
        (16, 64, 128, 4, 2, 0.10, 3),
    ),
)
RDNA = Machine(
    1.3e6,
    0.3e6,
    9e3,
    _shapes(
        (128, 128, 32, 8, 2, 0.70, 1),
        (128, 64, 32, 4, 2, 0.60, 2),
        (64, 128, 32, 4, 2, 0.60, 2),
        (64, 64, 32, 4, 2, 0.50, 4),
        (64, 16, 64, 4, 2, 0.20, 4),
        (16, 64, 64, 4, 2, 0.20, 4),
    ),
)
HOPPER_FLOAT64 = replace(
    HOPPER,
    rate=0.9e6,
    shapes=_shapes(
        (64, 64, 32, 4, 4, 0.92, 3),
        (64, 64, 64, 4, 3, 0.90, 3),
        (128, 64, 32, 4, 4, 0.78, 2),
        (64, 32, 32, 4, 4, 0.70, 4),
        (32, 64, 32, 4, 4, 0.70, 4),
        (128, 16, 32, 4, 4, 0.50, 4),
        (16, 128, 32, 4, 4, 0.50, 4),
        (32, 32, 64, 4, 4, 0.50, 4),
    ),
)
AMPERE = replace(HOPPER, rate=2.9e6, float32_rate=0.18e6, bandwidth=16e3)

_PERSISTENT = {(64, 128, 4), (64, 256, 4), (128, 128, 4), (128, 256, 8)}  # rows, columns and warps that gain by it
_LAUNCH = 1.7  # microseconds, for the kernel that adds up a split product
_START = 0.2  # microseconds of each program
_ADDRESSING = 64  # rows whose products take as long as addressing a scattered right factor does
_COLUMN_SUM = 0.002  # microseconds for a warp to add up one column, however many rows it has


@dataclass(frozen=True)
class Problem:
    batch: int
    rows: int
    columns: int
    depth: int
    run: int  # a tile's depth should divide this, so that a step stays within one tap of a filter
    item: int  # bytes of a factor
    precision: Precision
    stored: float  # bytes for each element of the result, in the epilogue
    loaded: float
    sums: int  # over the rows, in the epilogue
    traffic: int  # bytes of the factors and the result
    can_split: bool  # or be transposed: not where tiles differ in their terms, or MoE has counted their rows
    is_scattered: bool  # each term of the right factor needs an address of its own, as in a weight gradient's windows

    @property
    def on_matrix_cores(self) -> bool:
        return self.item == 2 or self.precision != "ieee"


def machine(problem: Problem, target: Target) -> Machine:
    if problem.precision == "float64":
        return HOPPER_FLOAT64
    if target.backend == "hip":
        return CDNA if target.warp_size == 64 else RDNA
    return AMPERE if target.name == "sm_80" else HOPPER


def ranked(problem: Problem, target: Target) -> list[Tiles]:
    """Fastest first, by the model. Each shape comes with its two best numbers of splits."""
    model, estimates = machine(problem, target), dict[Tiles, float]()
    for shape, tiles in _candidates(problem, model, target):
        ways = [replace(tiles, splits=splits) for splits in _splits(problem, tiles, target.processors * shape.resident)]
        timed = {way: _estimate(problem, way, shape, model, target.processors) for way in ways}
        for way in sorted(timed, key=timed.__getitem__)[:2]:
            estimates[way] = timed[way]
            if model is HOPPER and _suits_persistence(problem, way, target.processors * shape.resident):
                looping = replace(way, stages=min(shape.tiles.stages, 3), persistent=shape.resident)
                estimates[looping] = 0.95 * timed[way]
    return sorted(estimates, key=estimates.__getitem__)


def _candidates(problem: Problem, model: Machine, target: Target) -> Iterator[tuple[Shape, Tiles]]:
    """Hopper's threads each hold a few long rows of a tile, and its wide tiles are faster than its tall ones.

    So transposing pays where columns are summed, where they are few, and where the right factor is scattered.
    """
    may_transpose = model is HOPPER and problem.can_split and problem.on_matrix_cores
    gains = problem.sums or problem.is_scattered or 32 < problem.columns <= 64 < problem.rows
    for shape in model.shapes:
        tiles = _fitted(shape.tiles, problem)
        is_small = tiles.rows * tiles.columns <= 64 * tiles.warps * target.warp_size
        if is_small or problem.on_matrix_cores:
            yield shape, tiles
        fits = is_small or not (problem.sums and problem.loaded)  # an epilogue with such sums cannot go in pieces
        if may_transpose and gains and fits:
            yield shape, replace(tiles, is_transposed=True)


def _suits_persistence(problem: Problem, tiles: Tiles, room: int) -> bool:
    """A program that loops over tiles loads the next while it stores the last. That pays for short, plain products."""
    is_light = problem.stored + problem.loaded <= 2 and (tiles.is_transposed or not problem.sums)
    is_short = tiles.splits == 1 and 2 * tiles.depth <= problem.depth <= 18 * tiles.depth
    is_large = (tiles.rows, tiles.columns, tiles.warps) in _PERSISTENT
    is_plain = problem.can_split and problem.item == 2 and is_light
    return is_plain and is_short and is_large and _programs(problem, tiles) > 2 * room


def _fitted(tiles: Tiles, problem: Problem) -> Tiles:
    has_thin_windows = problem.item == 2 and problem.run <= 16 < problem.depth <= 1024
    if has_thin_windows and problem.columns <= tiles.columns == 16:
        # Loads ahead of their use would bypass the L1 cache, which serves most of these.
        return replace(tiles, depth=16, stages=1)
    depth = min(tiles.depth * 2 // problem.item, power_of_two(problem.depth))
    if not problem.on_matrix_cores:
        depth = min(depth, 32)
    dividing = problem.run & -problem.run
    depth = max(min(depth, dividing) if dividing >= 32 else depth, 16)
    return replace(tiles, depth=depth, stages=max(min(tiles.stages, ceil_div(problem.depth, depth)), 2))


def _programs(problem: Problem, tiles: Tiles) -> int:
    rows, columns = _sides(tiles)
    return problem.batch * ceil_div(problem.rows, rows) * ceil_div(problem.columns, columns)


def _sides(tiles: Tiles) -> tuple[int, int]:
    """How many of the product's own rows and columns a tile holds."""
    return (tiles.columns, tiles.rows) if tiles.is_transposed else (tiles.rows, tiles.columns)


def _splits(problem: Problem, tiles: Tiles, room: int) -> set[int]:
    """Counts that just fill the device a few times, each with enough steps to be worth a program."""
    most = ceil_div(problem.depth, tiles.depth) // 4 if problem.can_split else 1
    return {1} | {max(min(int(room * waves) // _programs(problem, tiles), most), 1) for waves in (0.5, 1, 2, 3)}


def _estimate(problem: Problem, tiles: Tiles, shape: Shape, model: Machine, processors: int) -> float:
    area, each = tiles.rows * tiles.columns, ceil_div(_programs(problem, tiles) * tiles.splits, processors)
    depth = ceil_div(ceil_div(problem.depth, tiles.depth), tiles.splits) * tiles.depth
    rate = model.rate * 2 / problem.item if problem.on_matrix_cores else model.float32_rate
    efficiency = shape.efficiency if problem.on_matrix_cores else shape.efficiency**0.5
    together = min(each, shape.resident)
    loop = 2 * area * depth / (rate * efficiency * (together / shape.resident) ** 0.4)
    loop *= 1 + _ADDRESSING / _sides(tiles)[0] / min(together, 2) ** 0.5 * problem.is_scattered
    moved, sums = (problem.stored + problem.loaded, problem.sums) if tiles.splits == 1 else (4, 0)
    # Operands beside many sums leave registers for few programs, which hide less of each other's waiting.
    crowding = max(area / (1024 * tiles.warps), 1) ** 0.5 if problem.loaded and tiles.splits == 1 else 1
    adding = sums * tiles.columns * tiles.warps * _COLUMN_SUM * (not tiles.is_transposed)
    end = _START + math.hypot(area * moved * crowding / model.bandwidth, adding)
    busy, memory = each * (loop + end / together**0.7), problem.traffic / (model.bandwidth * processors)
    partials = problem.batch * problem.rows * problem.columns * tiles.splits * 4
    adding_up = _LAUNCH + 2 * partials / (model.bandwidth * processors) if tiles.splits > 1 else 0
    return (busy**4 + memory**4) ** 0.25 + adding_up  # a soft maximum
