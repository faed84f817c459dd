"""Packs the slots that launches use into one workspace, by lifetime."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Sequence

from hipserve.engines.contract import Launch, Operand, Slot

GRAIN = 256


def slots_of(launch: Launch) -> list[Slot]:
    slots = (arg.slot if isinstance(arg, Operand) else arg for arg in launch.args)
    return list(dict.fromkeys(slot for slot in slots if isinstance(slot, Slot)))


def pack(launches: Sequence[Launch], is_outside: Callable[[Slot], bool]) -> tuple[dict[Slot, int], int]:
    """Each slot's offset, and the size of the whole. A slot lives from its first launch to its last."""
    used = [[slot for slot in slots_of(launch) if not is_outside(slot)] for launch in launches]
    ending = defaultdict(list)
    for slot, last in {slot: position for position, slots in enumerate(used) for slot in slots}.items():
        ending[last].append(slot)
    arena, offsets = _Arena(), {}
    for position, slots in enumerate(used):
        for slot in slots:
            if slot not in offsets:
                offsets[slot] = arena.take(_rounded(slot))
        for slot in ending[position]:
            arena.release(offsets[slot], _rounded(slot))
    return offsets, arena.size


def _rounded(slot: Slot) -> int:
    return -(-max(slot.nbytes, 1) // GRAIN) * GRAIN


class _Arena:
    """Best fit, with neighbouring holes joined."""

    def __init__(self) -> None:
        self.size = 0
        self._holes: list[tuple[int, int]] = []  # (length, start), sorted
        self._end_of: dict[int, int] = {}
        self._start_of: dict[int, int] = {}

    def take(self, length: int) -> int:
        fit = bisect.bisect_left(self._holes, (length, 0))
        if fit < len(self._holes):
            start = self._holes[fit][1]
            end = self._fill(start)
            if start + length < end:
                self._dig(start + length, end)
            return start
        start = self._start_of.get(self.size, self.size)
        if start < self.size:
            self._fill(start)
        self.size = start + length
        return start

    def release(self, start: int, length: int) -> None:
        end = start + length
        if end in self._end_of:
            end = self._fill(end)
        if start in self._start_of:
            start = self._start_of[start]
            self._fill(start)
        self._dig(start, end)

    def _dig(self, start: int, end: int) -> None:
        bisect.insort(self._holes, (end - start, start))
        self._end_of[start], self._start_of[end] = end, start

    def _fill(self, start: int) -> int:
        end = self._end_of.pop(start)
        del self._start_of[end], self._holes[bisect.bisect_left(self._holes, (end - start, start))]
        return end
