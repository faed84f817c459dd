"""A captured computation as a plan, bound to the resident state."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from hipserve.client import Binding, Plan
from hipserve.torch.assembly import Assembly, Output
from hipserve.torch.state import State
from hipserve.torch.values import Input, Value, cast, replacing

NEXT = "next "


def graph_of(state: State, results: Mapping[str, Value], writes: Mapping[str, Value]) -> Assembly:
    outputs = {name: Output(value) for name, value in results.items()}
    for name, value in writes.items():
        old = state.inputs[name]
        outputs[NEXT + old.name] = Output(new := cast(value, old.dtype), old)
        if old.shadow:
            outputs[NEXT + old.shadow.name] = Output(replacing(old.shadow, new), old.shadow)
    return Assembly(outputs)


class Program:
    """`results` come back in each reply. `writes` are the next values of the state."""

    def __init__(
        self, state: State, results: Mapping[str, Value], writes: Mapping[str, Value], knobs: Mapping[str, int]
    ) -> None:
        assembly = graph_of(state, results, writes)
        self.graph, self._constants, self._state = assembly.graph, assembly.constants, state
        self.plan: Plan = state.client.build(self.graph, device=state.device, knobs=knobs)
        self._inputs = {port.name: port for port in self.plan.inputs}
        self._model: Plan | Binding | None = None
        self._sequence, self._writes = 0, bool(writes)

    def unbind(self) -> None:
        """The state has moved to other buffers."""
        self._model = None

    def request(self, feeds: Mapping[str, Any], seed: int, number: int) -> Callable[..., Any]:
        """However often the result is called, the state is written once. `seed` and `number` fix what is random."""
        self._model = self._model or self._bind()
        inputs = {name: value for name, value in feeds.items() if name in self._inputs}
        if seeds := self._inputs.get("seeds"):
            words = np.random.SeedSequence([seed, number]).generate_state(seeds.shape[0], np.uint64)
            inputs["seeds"] = (words >> 1).astype(np.int64)
        self._sequence += 1
        return partial(self._model.execute, inputs, sequence=self._sequence if self._writes else None)

    def _bind(self) -> Plan | Binding:
        constants = State(self._state.client, self.plan.device)
        constants.add({name: Input(tuple(data.shape), data.dtype, name) for name, data in self._constants.items()})
        constants.write(self._constants)
        buffers = self._state.buffers | constants.buffers
        ports = {port: port.name.removeprefix(NEXT) for port in (*self.plan.inputs, *self.plan.outputs)}
        bound = {port.name: buffers[name].view(port) for port, name in ports.items() if name in buffers}
        return self.plan.bind(bound) if bound else self.plan
