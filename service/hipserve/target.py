"""What engines and runtimes share: a description of a device, and code compiled for it."""

from typing import Literal

from msgspec import Struct

from hipserve.errors import UnknownDevice

KIB = 1024


class Target(Struct, frozen=True):
    """A function of its name alone, so a cache filled with no GPU hits on one."""

    name: str
    backend: Literal["hip", "cuda", "interpreter", "cpu"]
    warp_size: int
    shared_bytes: int  # the most that one block may use
    processors: int  # of the family's flagship; it only sizes grids

    @property
    def has_tf32(self) -> bool:
        return self.name in ("sm_80", "sm_90", "gfx942", "interpreter")

    @property
    def has_float64_cores(self) -> bool:
        return self.backend in ("cuda", "interpreter")

    @property
    def overlaps_launches(self) -> bool:
        """NVIDIA calls it programmatic dependent launch."""
        return self.name == "sm_90"

    def most_blocks(self, threads: int) -> int:
        """Along a grid's first axis. HIP counts an axis in threads, in 32 bits."""
        return (2**32 - 1) // threads if self.backend == "hip" else 2**31 - 1

    @staticmethod
    def named(name: str) -> "Target":
        if name not in TARGETS:
            raise UnknownDevice(f"unknown target {name!r}; the targets are {', '.join(TARGETS)}")
        return TARGETS[name]


TARGETS = {
    target.name: target
    for target in (
        Target("gfx90a", "hip", 64, 64 * KIB, 104),
        Target("gfx942", "hip", 64, 64 * KIB, 304),
        Target("gfx950", "hip", 64, 160 * KIB, 256),
        Target("gfx1100", "hip", 32, 64 * KIB, 96),
        Target("gfx1201", "hip", 32, 64 * KIB, 64),
        Target("sm_80", "cuda", 32, 163 * KIB, 108),
        Target("sm_90", "cuda", 32, 227 * KIB, 132),
        Target("interpreter", "interpreter", 32, 227 * KIB, 2),
        Target("cpu", "cpu", 1, 0, 1),
    )
}


class Binary(Struct, frozen=True):
    """One compiled kernel, as a device loads it."""

    name: str
    image: bytes
    signature: tuple[str, ...]  # of the arguments that a launch gives: "*fp16", "i32", "i64"
    block: int = 1
    shared_bytes: int = 0
    null_pointers: int = 0  # trailing parameters that the compiler added
    registers: int = 0
    spilled_bytes: int = 0
    starts_early: bool = False  # may be launched before the kernel ahead has ended, as it waits by itself
