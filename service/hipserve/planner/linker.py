"""Gives launches their addresses."""

from collections.abc import Mapping, Sequence

from hipserve.engines import Check, Launch, Operand, Slot, Source, arena
from hipserve.planner.plan import STATUS, WORKSPACE, Call, Pointer


class Linker:
    """Slots outside `regions` go to the workspace. Collects the sources and checks of the calls that it makes."""

    def __init__(self, launches: Sequence[Launch], regions: Mapping[Slot, int]) -> None:
        self._regions = regions
        self._offsets, self.workspace_bytes = arena.pack(launches, regions.__contains__)
        self.sources: dict[str, Source] = {}
        self.checks: dict[str, int] = {}

    def call(self, launch: Launch) -> Call:
        source = self.sources.setdefault(launch.source.digest, launch.source)
        return Call(source.digest, source.name, launch.grid, source.block, tuple(map(self._argument, launch.args)))

    def _argument(self, arg: Slot | Operand | Check | int) -> Pointer | int:
        if isinstance(arg, int):
            return arg
        if isinstance(arg, Check):
            return Pointer(STATUS, 4 * self.checks.setdefault(arg.message, len(self.checks)))
        slot, offset = (arg, 0) if isinstance(arg, Slot) else (arg.slot, arg.offset * arg.data_type.bits // 8)
        if slot in self._regions:
            return Pointer(self._regions[slot], offset)
        return Pointer(WORKSPACE, self._offsets[slot] + offset)
