"""The contract between the planner and an engine."""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import msgspec

from hipserve.graph import DataType, Node
from hipserve.protocol import Knob

if TYPE_CHECKING:
    from hipserve.engines.dataflow import Dataflow


@dataclass(eq=False)
class Slot:
    """A piece of device memory. The planner places those that an engine makes in the workspace, uninitialized."""

    nbytes: int
    alignment: int = 16


@dataclass(frozen=True)
class Operand:
    """A tensor's place in memory. Strides and offset count elements."""

    slot: Slot
    data_type: DataType
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0

    @property
    def aligned(self) -> bool:
        """Whether the first element is sure to lie on a 16-byte boundary."""
        return self.slot.alignment % 16 == 0 and self.offset * self.data_type.bits % 128 == 0


@dataclass(frozen=True)
class Check:
    """Points to an int32 that starts at zero. A kernel that stores 1 there fails the request with this message."""

    message: str


@dataclass(frozen=True)
class Source:
    """A kernel before compilation. No text from a client may reach it.

    `text` is a Python module that defines or imports the Triton function `name`, or HIP C++, or the JSON
    description of a call into the NumPy kernels. `signature` types the run-time parameters in order, in Triton's
    spelling, with ":16" after a pointer or integer that is a multiple of 16: ("*fp16:16", "i32").
    """

    language: Literal["triton", "hip", "numpy"]
    name: str
    text: str
    signature: tuple[str, ...]
    block: int = 1  # threads
    constants: Mapping[str, Any] = field(default_factory=dict)  # Triton's constexpr parameters
    options: Mapping[str, Any] = field(default_factory=dict)  # for Triton's compiler, such as num_stages

    @cached_property
    def digest(self) -> str:
        # repr keeps apart what JSON would not: 1 and 1.0, infinity and NaN.
        content = (
            self.language,
            self.name,
            self.text,
            self.signature,
            self.block,
            repr((self.constants, self.options)),
        )
        return hashlib.sha256(msgspec.msgpack.encode(content)).hexdigest()[:32]


@dataclass(frozen=True)
class Launch:
    """A slot or an operand among the arguments becomes the address of its first element."""

    source: Source
    grid: tuple[int, int, int]
    args: Sequence[Slot | Operand | Check | int]
    # (written, read): the kernel stays right when these two slots are the same memory.
    in_place: Sequence[tuple[Slot, Slot]] = ()


@dataclass(frozen=True)
class Declined:
    reason: str


BENCHMARKING = Knob("global.benchmarking", "Time each step's candidates on the device and keep the fastest.", 0)
WORKSPACE_LIMIT = Knob(
    "global.workspace_size_limit", "The most scratch bytes that one step may use.", 2**63 - 1, maximum=2**63 - 1
)
ALLOW_TF32 = Knob("allow_tf32", "Let float32 products round their operands to TF32.", 0)


class Engine(ABC):
    """Turns nodes into kernels. It sees a description of the device, so it needs no GPU."""

    name: str
    knobs: tuple[Knob, ...] = ()

    @cached_property
    def id(self) -> int:
        """hipDNN's engine id: the 64-bit FNV-1a hash of the name, unsigned."""
        digest = 0xCBF29CE484222325
        for byte in self.name.encode():
            digest = (digest ^ byte) * 0x100000001B3 % 2**64
        return digest

    @abstractmethod
    def claim(self, root: Node, flow: Dataflow) -> Sequence[Node] | Declined:
        """Name the nodes that this engine would run as one step with `root`, in running order, or say why not.

        The inputs of `root` are computed. Every other node must read only what is computed or is in the claim.
        """

    @abstractmethod
    def lower(self, nodes: Sequence[Node], flow: Dataflow) -> Iterator[Sequence[Launch]]:
        """Yield ways to run a claim, the best guess first. Only tuning and a workspace limit look past the first."""
