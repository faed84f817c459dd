"""The JSON that crosses the wire: the Open Inference Protocol's, and that of plans, buffers and devices."""

import math
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from hipserve.graph import DataType

JSON_LENGTH = "inference-header-content-length"
JSON_LENGTH_HEADER = JSON_LENGTH.encode()
DATA_TYPES = {data_type.protocol: data_type for data_type in DataType if data_type.name != "UNSET"}
# The protocol's own types. The others may travel as UINT8.
STANDARD_TYPES = frozenset(
    ("BOOL", "UINT8", "UINT16", "UINT32", "UINT64", "INT8", "INT16", "INT32", "INT64", "FP16", "BF16", "FP32", "FP64")
)

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
BufferKind = Literal["device", "shared"]
CacheLevel = Literal["miss", "disk", "memory"]


def wire_bytes(data_type: DataType, dims: tuple[int, ...]) -> int:
    """The size of a tensor in a request or reply, where types under 8 bits take a byte an element."""
    return math.prod(dims) * -(-data_type.bits // 8)


class TensorParameters(Struct, frozen=True, omit_defaults=True):
    binary_data_size: Count | None = None
    binary_data: bool | None = None
    shared_memory_region: str | None = None
    shared_memory_byte_size: Count | None = None
    shared_memory_offset: Count = 0
    classification: Count = 0  # an extension of the protocol that would change the reply, so it is refused


class InferTensor(Struct, frozen=True, omit_defaults=True):
    name: str
    datatype: str
    shape: tuple[Count, ...]
    parameters: TensorParameters = TensorParameters()
    data: tuple[Any, ...] | None = None


class RequestedOutput(Struct, frozen=True, omit_defaults=True):
    name: str
    parameters: TensorParameters = TensorParameters()


class InferParameters(Struct, frozen=True, omit_defaults=True):
    binary_data_output: bool = False
    as_uint8: bool = False
    device: str | None = None
    timeout: Count = 0  # microseconds in the queue; 0 is no limit
    sequence: Count | None = None
    timed: bool = False


class InferRequest(Struct, frozen=True, omit_defaults=True):
    inputs: tuple[InferTensor, ...] = ()
    outputs: tuple[RequestedOutput, ...] = ()
    parameters: InferParameters = InferParameters()
    id: str | None = None

    @property
    def regions(self) -> list[str]:
        """The ids of the buffers that it names."""
        tensors: tuple[InferTensor | RequestedOutput, ...] = self.inputs + self.outputs
        return [region for tensor in tensors if (region := tensor.parameters.shared_memory_region) is not None]


class InferReply(Struct, omit_defaults=True):
    model_name: str
    outputs: tuple[InferTensor, ...]
    id: str | None = None


class TensorInfo(Struct, frozen=True, omit_defaults=True):
    name: str
    uid: int
    datatype: str
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    bytes: int  # of the memory that its strides span
    alignment: int
    ragged: bool = False
    in_place: tuple[str, ...] | None = None  # of an output


class KernelInfo(Struct, frozen=True):
    name: str
    grid: tuple[int, int, int]
    block: tuple[int, int, int]


class StepInfo(Struct, frozen=True):
    engine: str
    nodes: tuple[int, ...]
    ops: tuple[str, ...]
    bytes_moved: int
    kernels: tuple[KernelInfo, ...]


class PlanInfo(Struct, frozen=True):
    id: str
    device: str | None
    target: str
    cache: CacheLevel
    workspace_bytes: int
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    steps: tuple[StepInfo, ...]


class Bound(Struct, frozen=True, forbid_unknown_fields=True):
    buffer: str
    offset: Count = 0


class BindingInfo(Struct, frozen=True):
    id: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


class ModelInfo(Struct, frozen=True):
    name: str
    platform: str
    inputs: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]


class BufferRequest(Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    bytes: Annotated[int, Meta(ge=1)]
    device: str | None = None
    kind: BufferKind = "device"
    ttl_seconds: Annotated[float, Meta(gt=0)] | None = None


class BufferInfo(Struct, frozen=True, omit_defaults=True):
    id: str
    bytes: int
    device: str
    kind: BufferKind
    ttl_seconds: float | None = None
    path: str | None = None


class Knob(Struct, frozen=True):
    name: str
    description: str
    default: int
    minimum: int = 0
    maximum: int = 1


class EngineInfo(Struct, frozen=True):
    name: str
    id: str
    knobs: tuple[Knob, ...]


class EngineAnswer(EngineInfo, frozen=True):
    applicable: bool
    reason: str | None
    workspace_bytes: int


class DeviceInfo(Struct, frozen=True):
    name: str
    target: str
    product: str
    ready: bool
    pid: int | None
    restarts: int
    memory_budget_bytes: int
    memory_used_bytes: int
    memory_idle_bytes: int
    handles: int
    handles_in_use: int
    queued: int
    plans_loaded: int
    captures: int


class ServerInfo(Struct, frozen=True):
    name: str
    version: str
    extensions: tuple[str, ...]


class Failure(Struct, frozen=True):
    error: str
    code: str
