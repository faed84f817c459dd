"""What the front process and a worker say to each other. Tensor bytes go through a handle's staging memory."""

from msgspec import Struct

from hipserve.planner.plan import Plan
from hipserve.runtime import ALIGNMENT
from hipserve.target import Binary

WIRE = 0  # the buffer number of a request's own tensors, row-major, as its body and its reply hold them


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


class Executable(Struct, frozen=True):
    plan: Plan
    binaries: dict[str, Binary]


class Place(Struct, frozen=True, array_like=True):
    buffer: int
    offset: int


class Layout(Struct, frozen=True):
    """Where a request keeps each port of a plan."""

    places: tuple[Place | None, ...]  # None for an output that nobody wants
    copied: frozenset[int]  # the inputs that an output would overwrite before they are read
    sent_bytes: int  # where the last input ends; past it, staging memory holds an earlier request's bytes
    input_bytes: int  # the wire holds the inputs, then the outputs
    wire_bytes: int


class Start(Struct):
    device: str
    staging: int  # a file descriptor, for all handles
    staging_bytes: int
    memory_bytes: int
    plan_cache_bytes: int
    busy_poll: float


class Status(Struct, frozen=True):
    """Sent when the device opens, and whenever a figure has changed."""

    target: str = ""
    product: str = ""
    budget_bytes: int = 0
    used_bytes: int = 0
    idle_bytes: int = 0
    plans: int = 0
    captures: int = 0
    failure: str | None = None  # why the worker is about to exit


class Operation(Struct, array_like=True, tag=True):
    pass


class Allocate(Operation):
    """Gives the path of a shared buffer."""

    buffer: int
    nbytes: int
    owner: str
    zeroed: bool
    shared_name: str | None


class Free(Operation):
    buffer: int


class Write(Operation):
    buffer: int
    offset: int
    nbytes: int


class Read(Operation):
    buffer: int
    offset: int
    nbytes: int


class Run(Operation):
    """Gives the device's seconds if `timed`. A worker that lacks the plan or the layout asks for them."""

    plan_key: int
    layout_key: int
    owner: str
    wire: int | None  # a buffer; without one, the wire is the staging memory
    timed: bool
    layout: bytes | None = None
    executable: bytes | None = None


class Tune(Operation):
    """Gives the position of the fastest candidate."""

    trial: bytes
    binaries: dict[str, Binary]


class Done(Struct, array_like=True):
    value: str | int | float | None = None
    error: tuple[str, str] | None = None  # its code and message
    lacks_plan: bool = False


Request = Allocate | Free | Write | Read | Run | Tune
