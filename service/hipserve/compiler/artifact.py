"""A compiled plan as the front process holds it: mostly encoded, since only a worker reads its steps."""

from dataclasses import dataclass

import msgspec
from msgspec import Struct

from hipserve.planner import Options, Plan
from hipserve.planner.plan import Port, Step
from hipserve.protocol import CacheLevel, KernelInfo, StepInfo, TensorInfo
from hipserve.target import Binary
from hipserve.worker.messages import Executable


class Record(Struct, frozen=True):
    """All that it takes to make a plan for any target."""

    id: str
    graph: bytes
    options: Options


@dataclass(frozen=True)
class Artifact:
    record: Record
    plan: Plan  # without its steps
    steps: bytes  # their description, in JSON
    executable: bytes

    @staticmethod
    def link(record: Record, plan: Plan, binaries: dict[str, Binary]) -> "Artifact":
        steps = msgspec.json.encode([describe_step(step) for step in plan.steps])
        executable = msgspec.msgpack.encode(Executable(plan, {digest: binaries[digest] for digest in plan.kernels}))
        return Artifact(record, msgspec.structs.replace(plan, steps=()), steps, executable)

    @property
    def nbytes(self) -> int:
        return len(self.record.graph) + len(self.steps) + len(self.executable) + 1024 * len(self.plan.ports)

    def describe(self, device: str | None, cache: CacheLevel) -> dict[str, object]:
        """The fields of a `PlanInfo`."""
        plan = self.plan
        return {
            "id": plan.id,
            "device": device,
            "target": plan.target,
            "cache": cache,
            "workspace_bytes": plan.workspace_bytes,
            "inputs": [describe_port(port) for port in plan.inputs],
            "outputs": [describe_port(port, plan) for port in plan.outputs],
            "steps": msgspec.Raw(self.steps),
        }


def describe_port(port: Port, output_of: Plan | None = None) -> TensorInfo:
    in_place = tuple(output_of.inputs[position].name for position in port.in_place) if output_of else None
    layout = port.dims, port.strides, port.nbytes, port.alignment, port.ragged
    return TensorInfo(port.name, port.uid, port.data_type.protocol, *layout, in_place)


def describe_step(step: Step) -> StepInfo:
    kernels = tuple(KernelInfo(call.name, call.grid, (call.block, 1, 1)) for call in step.calls)
    return StepInfo(step.engine, step.nodes, step.ops, step.bytes_moved, kernels)
