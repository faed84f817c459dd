"""A captured computation as a plan, bound to the resident state."""

from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any

import numpy as np
import torch

from hipserve.client import Binding, Plan
from hipserve.torch.assembly import Assembly, Output
from hipserve.torch.state import State
from hipserve.torch.values import Input, Value, cast, replacing

NEXT = "next "
MOST_PROGRAMS = 64


def remember[Built](table: dict[Hashable, Built], key: Hashable, built: Built) -> Built:
    """The oldest gives way, so that ever new shapes cannot fill the device with bindings and constants."""
    table[key] = built
    if len(table) > MOST_PROGRAMS:
        del table[next(iter(table))]
    return built


def _assemble(state: State, results: Mapping[str, Value], writes: Mapping[str, Value]) -> Assembly:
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
        assembly = _assemble(state, results, writes)
        self.plan: Plan = state.client.build(assembly.graph, device=state.device, knobs=knobs)
        self._inputs = {port.name: port for port in self.plan.inputs}
        self._model = self._bind(state, assembly.constants)
        self._sequence, self._writes = 0, bool(writes)

    def request(self, feeds: Mapping[str, Any], seed: int, number: int) -> Callable[..., Any]:
        """However often the result is called, the state is written once. `seed` and `number` fix what is random."""
        inputs = {name: value for name, value in feeds.items() if name in self._inputs}
        if seeds := self._inputs.get("seeds"):
            words = np.random.SeedSequence([seed, number]).generate_state(seeds.shape[0], np.uint64)
            inputs["seeds"] = (words >> 1).astype(np.int64)
        self._sequence += 1
        return partial(self._model.execute, inputs, sequence=self._sequence if self._writes else None)

    def _bind(self, state: State, tables: Mapping[str, torch.Tensor]) -> Plan | Binding:
        constants = State(state.client, self.plan.device)
        constants.add({name: Input(tuple(data.shape), data.dtype, name) for name, data in tables.items()})
        constants.write(tables)
        buffers = state.buffers | constants.buffers
        ports = {port: port.name.removeprefix(NEXT) for port in (*self.plan.inputs, *self.plan.outputs)}
        bound = {port.name: buffers[name].view(port) for port, name in ports.items() if name in buffers}
        return self.plan.bind(bound) if bound else self.plan
