"""Turns a step's candidates into small plans that a device can time on scratch memory."""

import hashlib

import msgspec

from hipserve.engines import Dataflow, Slot, Source, arena
from hipserve.engines.manager import Claim
from hipserve.planner.linker import Linker
from hipserve.planner.plan import Plan, Port, Step, Trial


def trial(claim: Claim, flow: Dataflow) -> tuple[Trial, dict[str, Source]]:
    """Equal steps get equal keys, in any graph."""
    nodes = set(claim.nodes)
    used = {slot for way in claim.candidates for launch in way for slot in arena.slots_of(launch)}
    inputs: dict[Slot, Port] = {}
    outputs: dict[Slot, Port] = {}
    for tensor in (tensor for node in claim.nodes for tensor in node.inputs + node.outputs if tensor.value is None):
        operand = flow.operand(tensor)
        slot = operand.slot
        port = Port("", 0, operand.data_type, operand.dims, operand.strides, slot.nbytes, slot.alignment)
        if flow.writer.get(slot) not in nodes:
            inputs.setdefault(slot, port)
        elif slot in used and flow.escapes(slot, nodes):
            outputs.setdefault(slot, port)
    regions = {slot: region for region, slot in enumerate([*inputs, *outputs])}
    plans, sources = [], dict[str, Source]()
    for way in claim.candidates:
        linker = Linker(way, regions)
        step = Step(claim.engine.name, (), (), tuple(map(linker.call, way)), 0)
        ports = tuple(inputs.values()), tuple(outputs.values())
        plans.append(Plan("", flow.target.name, *ports, (step,), linker.workspace_bytes, tuple(linker.checks)))
        sources |= linker.sources
    key = hashlib.sha256(msgspec.msgpack.encode([plan.steps for plan in plans])).hexdigest()[:32]
    return Trial(key, tuple(plans)), sources
