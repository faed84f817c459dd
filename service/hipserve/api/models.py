"""What inference runs: a plan on a device, or a binding of one."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping, Sequence
from time import perf_counter
from typing import TYPE_CHECKING

from hipserve.api.buffers import new_id, numbers
from hipserve.api.placement import Placement, overwritten_inputs
from hipserve.compiler.artifact import Artifact, describe_port
from hipserve.errors import HipserveError, InvalidRequest
from hipserve.graph.spelling import quote
from hipserve.protocol import TensorInfo
from hipserve.worker.supervisor import Supervisor

if TYPE_CHECKING:
    from hipserve.api.call import Call


def listed(names: Sequence[str], most: int = 12) -> str:
    return ", ".join(map(quote, names[:most])) + ", ..." * (len(names) > most) or "none"


class Model:
    def __init__(self, artifact: Artifact, device: Supervisor) -> None:
        self.artifact, self.device, self.plan = artifact, device, artifact.plan
        self.id, self.plan_key = self.plan.id, next(numbers)
        self.ports, self.used = self.plan.ports, perf_counter()
        self.baked = frozenset(self.plan.baked)
        self.positions = {port.name: position for position, port in enumerate(self.ports)}
        self.positions |= {f"uid:{port.uid}": position for position, port in enumerate(self.ports)}
        self.bound: Mapping[int, Placement] = {}
        self.calls: OrderedDict[Hashable, Call] = OrderedDict()  # the requests seen lately, oldest first

    def position(self, name: str, is_input: bool | None = None) -> int:
        """Of a port that is not bound."""
        position, inputs = self.positions.get(name), len(self.plan.inputs)
        if position is None or is_input == (position >= inputs):
            kind = {None: "tensor", True: "input", False: "output"}[is_input]
            ports = {None: self.ports, True: self.plan.inputs, False: self.plan.outputs}[is_input]
            raise InvalidRequest(
                f"the plan has no {kind} {quote(name)}; it has {listed([port.name for port in ports])}"
            )
        if position in self.bound:
            raise InvalidRequest(f"tensor {quote(name)} is already bound; leave it out of the request")
        return position

    def describe_unbound(self) -> tuple[tuple[TensorInfo, ...], tuple[TensorInfo, ...]]:
        unbound = [(position, port) for position, port in enumerate(self.ports) if position not in self.bound]
        count = len(self.plan.inputs)
        inputs = tuple(describe_port(port) for position, port in unbound if position < count)
        return inputs, tuple(describe_port(port, self.plan) for position, port in unbound if position >= count)


class Binding(Model):
    """It holds its plan, whatever becomes of that in the caches, and ends with any of its buffers."""

    def __init__(self, model: Model, bound: Mapping[int, Placement], table: dict[str, "Binding"]) -> None:
        overwritten_inputs(model.plan, bound)
        vars(self).update(vars(model))
        self.id, self.bound, self.calls = new_id(model.device.connection), bound, OrderedDict()
        self.used = perf_counter()
        self.sequence = -1  # of the last request that carried one
        self.answer: tuple[bytes, bytes] | HipserveError = (b"", b"")  # its body and headers
        self._table = table
        table[self.id] = self
        for buffer, _ in bound.values():
            buffer.bindings.add(self)

    def end(self) -> None:
        del self._table[self.id]
        self.calls.clear()
        for buffer, _ in self.bound.values():
            buffer.bindings.discard(self)
            buffer.used = max(buffer.used, self.used)
