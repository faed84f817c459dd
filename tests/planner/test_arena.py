import itertools
import random

import pytest

from hipserve.engines import Launch, Slot, Source, arena


def launches(*groups):
    return [Launch(Source("hip", "kernel", "", ()), (1, 1, 1), slots) for slots in groups]


@pytest.mark.parametrize("seed", range(30))
def test_slots_that_are_live_together_never_overlap(seed):
    rng = random.Random(seed)
    slots = [Slot(rng.choice([1, 256, 257, 1000, 5000])) for _ in range(40)]
    groups = [rng.sample(slots[max(step - 8, 0) : step + 3], 3) for step in range(38)]
    offsets, size = arena.pack(launches(*groups), lambda slot: False)
    lives = {slot: [step for step, group in enumerate(groups) if slot in group] for slot in offsets}
    assert all(offset % 256 == 0 and offset + slot.nbytes <= size for slot, offset in offsets.items())
    for a, b in itertools.combinations(offsets, 2):
        if lives[a][0] <= lives[b][-1] and lives[b][0] <= lives[a][-1]:
            assert offsets[a] + a.nbytes <= offsets[b] or offsets[b] + b.nbytes <= offsets[a]


def test_neighbouring_holes_join():
    a, b, last, large = Slot(256), Slot(256), Slot(256), Slot(512)
    assert arena.pack(launches([a, b, last], [last, large]), lambda slot: False)[1] == 768
