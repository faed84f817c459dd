"""How a kernel's variables are shared out among programs, loop steps and lanes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hipserve.engines.fusion.statement import Product
from hipserve.engines.fusion.style import Style
from hipserve.engines.index import Var
from hipserve.target import Target

_WORTH_SPLITTING = 32768  # the work of one program, past which a second launch costs less than idle processors
_MOST_THREADS = 1024
_MOST_STAGED = 8  # loads of one step. More keep memory busy by themselves, and may share lines of the L1 cache
_SHORT_COLUMN = 128
_MOST_TOTALS, _MOST_LOADED = 64, 112  # of one thread


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def power_of_two(at_least: float) -> int:
    return 1 << (max(int(at_least), 1) - 1).bit_length()


class Span:
    """A variable as a program's chunk, a step of its loop and a lane of its tile."""

    def __init__(self, size: int, lanes: int = 1, steps: int = 1) -> None:
        self.size = size
        self.chunk, self.step, self.lane = Var(ceil_div(size, lanes * steps)), Var(steps), Var(lanes)
        self.index = (self.chunk.index * steps + self.step.index) * lanes + self.lane.index

    @property
    def per_program(self) -> int:
        return self.step.size * self.lane.size


@dataclass(frozen=True)
class Grid:
    outer: Span
    rows: Span
    columns: Span
    depth: Span  # of a matrix product
    warps: int
    stages: int = 1
    persistent: int = 0
    is_interleaved: bool = False  # neighbouring programs differ in `outer`

    @property
    def programs(self) -> int:
        return self.outer.chunk.size * self.rows.chunk.size * self.columns.chunk.size * self.depth.chunk.size


def _warps(elements: int, per_thread: float, target: Target, style: Style, most: int = 16) -> int:
    wanted = min(power_of_two(elements / per_thread / target.warp_size), most) * style.warps
    return min(power_of_two(wanted), _MOST_THREADS // target.warp_size, power_of_two(elements / target.warp_size))


def _rows(size: int, lanes: int, others: int, warps: int, target: Target) -> Span:
    """Programs loop over rows only where there would be more of them than a grid holds."""
    room = target.most_blocks(warps * target.warp_size) // others
    return Span(size, lanes, ceil_div(ceil_div(size, lanes), max(room, 1)))


def elementwise(rows: int, columns: int, per_thread: int, target: Target, style: Style) -> Grid:
    warps = power_of_two((8 if columns > 1 else 4) * 32 / target.warp_size * style.warps)
    threads, each = warps * target.warp_size, power_of_two(per_thread * style.work * (2 if columns > 1 else 1))
    while each > 1 and rows * columns < threads * each * target.processors:
        each //= 2
    across = min(power_of_two(columns), max(64, threads * each // power_of_two(rows)))
    down = min(max(threads * each // across, 1), power_of_two(rows))
    return Grid(
        Span(1), _rows(rows, down, ceil_div(columns, across), warps, target), Span(columns, across), Span(1), warps
    )


@dataclass(frozen=True)
class Reduction:
    rows: int
    columns: int
    along: bool  # whether neighbours in memory are in one row
    item: int  # bytes
    loaded: int  # bytes for one term, over all its loads
    has_vectors: bool  # whether a thread can load 16 bytes at once
    may_split: bool
    target: Target

    @property
    def fills_device(self) -> bool:
        """With its rows alone."""
        return self.rows >= (4 if self.along else 256) * self.target.processors

    @property
    def is_split(self) -> bool:
        """Whether several programs share a row."""
        least = 1 if self.along else min(32 // self.item, self.rows) * max(self.loaded // 2, 1)  # for each column
        return self.may_split and self.columns * least > _WORTH_SPLITTING and not self.fills_device

    def grid(self, style: Style, streams: Sequence[int], sums: int, reads_twice: bool, is_crossed: bool) -> Grid:
        """`streams` are the item sizes of the loads along a row, and `sums` counts the reductions over it.

        A crossed kernel also reduces over its rows, so each program takes many and holds them whole.
        """
        # Each sum keeps a whole tile of running totals in registers, and each load a tile of values.
        room = min(max(_MOST_TOTALS // max(sums, 1), 2), _MOST_LOADED // max(len(streams), 1), 16)
        per_thread = power_of_two(max(room, 1) + 1) // 2 * style.work
        if self.is_split:  # fewer where processors would be idle, or where each element needs an address of its own
            share = max(power_of_two(self.rows * self.columns / (1024 * self.target.processors)), 4)
            per_thread = min(per_thread, min(share, 16 if self.along or self.has_vectors else 8) * style.work)
        # Warps that share a short column would spend most of their time on each other's totals.
        is_short = not self.along and self.columns <= _SHORT_COLUMN and self.fills_device
        target, whole, tile = self.target, power_of_two(self.columns), int((64 if is_short else 256) * per_thread)
        if self.along:
            fits = whole * max(len(streams), 1) <= style.held or whole <= 8192
            held = is_crossed or (fits and reads_twice and not self.is_split)
            # Wide steps keep few rows in flight, so that a second pass finds its row in the cache.
            across = whole if held else min(whole, tile * 2 if reads_twice else tile)
            down, narrowest = min(max(tile // 2 // across, 1), power_of_two(self.rows)), 1
        else:
            down, narrowest = min(max(128 // self.item, tile // whole), power_of_two(self.rows)), 32 // self.item
        while down > narrowest and not self.is_split and ceil_div(self.rows, down) < target.processors:
            down //= 2
        if not self.along:
            across = min(whole, max(tile // down, 1))
        warps = _warps(down * across, per_thread, target, style)
        steps = ceil_div(self.columns, across)
        if self.is_split:
            waves = style.waves / 2 if sums > 1 and not self.along else style.waves  # as many as registers hold at once
            parts = max(int(waves * target.processors) // ceil_div(self.rows, down), 2)
            steps = min(max(ceil_div(steps, parts), 2), steps)
        columns = Span(self.columns, across, steps)
        rows = _rows(self.rows, down, columns.chunk.size, warps, target)
        if is_crossed:
            rows = Span(self.rows, down, ceil_div(self.rows, down * style.waves * target.processors // 2))
        # Loads ahead of their use wait in shared memory, of which AMD's GPUs have too little.
        ahead = (style.stages - 1) * down * across * sum(streams)
        is_long = max(rows.step.size, columns.step.size) > 3 and not (reads_twice and columns.step.size > 1)
        can_stage = target.backend != "hip" and ahead <= target.shared_bytes // 2 and len(streams) <= _MOST_STAGED
        stages = style.stages if is_long and can_stage and self.has_vectors else 1
        return Grid(Span(1), rows, columns, Span(1), warps, stages)


def product(batch: int, rows: int, columns: int, depth: int, cut: Product) -> Grid:
    tiles = cut.tiles
    steps = ceil_div(ceil_div(depth, tiles.depth), tiles.splits)
    spans = Span(batch), Span(rows, tiles.rows), Span(columns, tiles.columns), Span(depth, tiles.depth, steps)
    return Grid(*spans, tiles.warps, tiles.stages, tiles.persistent, cut.is_interleaved)
