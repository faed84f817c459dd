"""From a graph to a plan and the sources of its kernels."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from hipserve.engines import Check, Dataflow, EngineManager, Launch, Slot, Source, arena
from hipserve.engines import numpy as numpy_engine
from hipserve.engines.fusion.relayout import relayout
from hipserve.engines.manager import Claim
from hipserve.graph import Graph, Node, Tensor, row_major
from hipserve.planner.linker import Linker
from hipserve.planner.options import Options, normalize, plan_id
from hipserve.planner.plan import ROW_MAJOR, Plan, Port, Step, Trial
from hipserve.planner.trials import trial
from hipserve.target import Target


@dataclass(frozen=True)
class Draft:
    """With `trials`, the plan is provisional: time them, and draft again with the choices."""

    plan: Plan
    sources: dict[str, Source]
    trials: list[Trial]


def draft(graph: Graph, target: Target, options: Options | None = None, choices: Mapping[str, int] = {}) -> Draft:
    options = normalize(options or Options())
    context = EngineManager.default().context(graph, target, options.engine, options.knobs)
    flow = context.flow
    ways, trials, sources = [], {}, dict[str, Source]()
    for claim in context.claims:
        choice = 0
        if len(claim.candidates) > 1:
            contest, contenders = trial(claim, flow)
            choice = choices.get(contest.key, 0)
            if contest.key not in choices:
                trials[contest.key] = contest
                sources |= contenders
        ways.append(claim.candidates[choice])
    plan, needed = _assemble(plan_id(graph, options), flow, context.claims, ways)
    return Draft(plan, sources | needed, list(trials.values()))


def _assemble(
    id: str, flow: Dataflow, claims: Sequence[Claim], ways: Sequence[Sequence[Launch]]
) -> tuple[Plan, dict[str, Source]]:
    graph, launches, staged = flow.graph, list(itertools.chain(*ways)), Slot(0, alignment=1)
    regions = {flow.operand(tensor).slot: region for region, tensor in enumerate([*graph.inputs, *graph.outputs])}
    linker = Linker(launches, regions | {staged: ROW_MAJOR})
    in_place = _in_place(flow, launches)

    def port(tensor: Tensor, is_input: bool) -> Port:
        relayout = _relayout(tensor, is_input, staged, flow)
        return Port(
            graph.label(tensor),
            tensor.uid,
            tensor.data_type,
            tensor.dims,
            tensor.strides,
            tensor.nbytes,
            tensor.alignment,
            linker.call(relayout) if relayout else None,
            tensor.ragged_offset is not None,
            tuple(regions[slot] for slot in in_place.get(tensor, ())),
        )

    position = {node: position for position, node in enumerate(graph.nodes)}
    steps = []
    for claim, way, views in zip(claims, ways, _share_out_views(flow, claims), strict=True):
        nodes = sorted([*claim.nodes, *views], key=position.__getitem__)
        where, ops = tuple(position[node] for node in nodes), tuple(node.op for node in nodes)
        steps.append(Step(claim.engine.name, where, ops, tuple(map(linker.call, way)), _bytes_moved(claim, flow)))
    inputs = tuple(port(tensor, True) for tensor in graph.inputs)
    outputs = tuple(port(tensor, False) for tensor in graph.outputs)
    baked = [tensor for tensor in graph.tensors if tensor.value is not None]
    names = tuple(name for tensor in baked for name in (graph.label(tensor), f"uid:{tensor.uid}"))
    plan = Plan(
        id, flow.target.name, inputs, outputs, tuple(steps), linker.workspace_bytes, tuple(linker.checks), names
    )
    return plan, linker.sources


def _relayout(tensor: Tensor, is_input: bool, staged: Slot, flow: Dataflow) -> Launch | None:
    extents = zip(tensor.dims, tensor.strides, row_major(tensor.dims), strict=True)
    in_order = all(extent == 1 or stride == wanted for extent, stride, wanted in extents)
    if in_order and tensor.data_type.bits >= 8 and not tensor.ragged_offset:
        return None
    ragged = (flow.operand(tensor.ragged_offset), tensor.ragged_offset_multiplier) if tensor.ragged_offset else None
    check = Check(f"the ragged offsets of {tensor} must not decrease, and must lie within its memory")
    if flow.target.backend == "cpu":
        return numpy_engine.relayout(flow.operand(tensor), is_input, staged, ragged, check)
    return relayout(flow.operand(tensor), is_input, staged, ragged, check, flow.target)


def _in_place(flow: Dataflow, launches: Sequence[Launch]) -> dict[Tensor, list[Slot]]:
    """For each output, the inputs that it updates and that nothing reads once it is written."""
    first: dict[Slot, int] = {}
    last: dict[Slot, int] = {}
    for position, launch in enumerate(launches):
        for slot in arena.slots_of(launch):
            first.setdefault(slot, position)
            last[slot] = position

    # The offsets of a ragged output are read again after the last step, to make it row-major.
    read_last = {flow.operand(each.ragged_offset).slot for each in flow.graph.outputs if each.ragged_offset}

    def may_share(written: Slot, read: Slot) -> bool:
        start, end = first[written], last.get(read, -1)
        is_free = end < start or (end == start and (written, read) in launches[start].in_place)
        return is_free and read not in read_last

    return {
        output: [
            slot for slot in (flow.operand(each).slot for each in origins) if may_share(flow.operand(output).slot, slot)
        ]
        for output, origins in flow.updates.items()
    }


def _share_out_views(flow: Dataflow, claims: Sequence[Claim]) -> list[list[Node]]:
    """A free view runs nothing. It is listed with the first step that touches its memory."""
    first: dict[Slot, int] = {}
    for position, claim in enumerate(claims):
        for node in claim.nodes:
            for slot in flow.reads[node] + flow.writes[node]:
                first.setdefault(slot, position)
    views: list[list[Node]] = [[] for _ in claims]
    for view in flow.free_views:
        views[first.get(flow.operand(view.outputs[0]).slot, 0)].append(view)
    return views


def _bytes_moved(claim: Claim, flow: Dataflow) -> int:
    nodes = set(claim.nodes)
    read = {slot for node in nodes for slot in flow.reads[node] if flow.writer.get(slot) not in nodes}
    written = {slot for node in nodes for slot in flow.writes[node] if flow.escapes(slot, nodes)}
    return sum(slot.nbytes for slot in read | written)
