"""Philox4x32-10 (Salmon and others, "Parallel random numbers: as easy as 1, 2, 3"), keyed as Triton keys it."""

from typing import Any

import numpy as np
from numpy import ndarray

MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
KEY_STEPS = 0x9E3779B9, 0xBB67AE85
LOW = 0xFFFFFFFF


def philox(seed: int, *counter: Any) -> list[ndarray]:
    """Four 32-bit words for each counter of four, whose parts broadcast. Only their low 32 bits count."""
    c0, c1, c2, c3 = (np.asarray(word).astype(np.uint64) & LOW for word in counter)
    for step in range(10):
        k0, k1 = (seed + step * KEY_STEPS[0]) & LOW, ((seed >> 32) + step * KEY_STEPS[1]) & LOW
        first, second = c0 * MULTIPLIERS[0], c2 * MULTIPLIERS[1]
        c0, c1, c2, c3 = (second >> 32) ^ c1 ^ k0, second & LOW, (first >> 32) ^ c3 ^ k1, first & LOW
    return [c0, c1, c2, c3]


def uniform(words: ndarray) -> ndarray:
    return (words >> 8).astype(np.float32) * np.float32(2**-24)
