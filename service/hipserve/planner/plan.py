"""A plan in its stored form: launches and addresses, with nothing left of the graph."""

from msgspec import Struct

from hipserve.graph import DataType

# A pointer's region is a position in `Plan.ports`, or one of these.
WORKSPACE = -1
STATUS = -2  # one int32 for each of `Plan.checks`, zero before a run
ROW_MAJOR = -3  # in a port's `relayout` only: the tensor as a request or reply holds it


class Pointer(Struct, frozen=True, array_like=True):
    region: int
    offset: int = 0  # bytes


class Call(Struct, frozen=True):
    kernel: str  # the digest of its source
    name: str
    grid: tuple[int, int, int]
    block: int
    args: tuple[Pointer | int, ...]


class Step(Struct, frozen=True):
    engine: str
    nodes: tuple[int, ...]  # positions in the posted graph
    ops: tuple[str, ...]  # what each of them does, for people
    calls: tuple[Call, ...]
    bytes_moved: int  # the tensors that the step reads from and leaves in memory


class Port(Struct, frozen=True):
    """An input or output."""

    name: str  # "uid:7" where the tensor's own is empty or repeated
    uid: int
    data_type: DataType
    dims: tuple[int, ...]
    strides: tuple[int, ...]
    nbytes: int  # of the memory that its strides span
    alignment: int
    # Copies a row-major input into its layout, or an output out of it. None where the two are the same bytes.
    # That of a ragged tensor reads its offsets, so it runs after the others.
    relayout: Call | None = None
    ragged: bool = False
    in_place: tuple[int, ...] = ()  # of an output: positions of the inputs whose very address it may have


class Plan(Struct, frozen=True):
    id: str
    target: str
    inputs: tuple[Port, ...]
    outputs: tuple[Port, ...]
    steps: tuple[Step, ...]
    workspace_bytes: int  # it starts on a 256-byte boundary and may hold anything
    checks: tuple[str, ...] = ()  # the error for each status word that a kernel may set
    baked: tuple[str, ...] = ()  # the names, and "uid:7" forms, of baked scalars: a value sent for one is ignored

    @property
    def ports(self) -> tuple[Port, ...]:
        return self.inputs + self.outputs

    @property
    def kernels(self) -> set[str]:
        calls = [call for step in self.steps for call in step.calls] + [port.relayout for port in self.ports]
        return {call.kernel for call in calls if call}


class Trial(Struct, frozen=True):
    """Ways to run one step, each as a plan of its own with the same ports, for a device to time."""

    key: str
    candidates: tuple[Plan, ...]
