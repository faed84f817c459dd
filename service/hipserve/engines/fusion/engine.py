"""TRITON_FUSED, and the base of the engines that add a matrix product to it."""

from collections.abc import Iterator, Sequence

from hipserve.engines import arena
from hipserve.engines.contract import BENCHMARKING, WORKSPACE_LIMIT, Declined, Engine, Knob, Launch, Slot
from hipserve.engines.dataflow import Dataflow
from hipserve.engines.fusion import claims
from hipserve.engines.fusion.launches import launches
from hipserve.engines.fusion.lower import LOWERINGS, unusable_tensor
from hipserve.engines.fusion.program import Program
from hipserve.engines.fusion.style import FRUGAL, MEMORY_STYLES, Style
from hipserve.graph import Concat, Gather, Node, Pointwise, PointwiseMode, View

_SELECTIONS = (PointwiseMode.IDENTITY, PointwiseMode.BINARY_SELECT)


def is_fusable(node: Node) -> bool:
    return type(node) in LOWERINGS and not unusable_tensor(node)


class FusedEngine(Engine):
    name = "TRITON_FUSED"
    knobs: tuple[Knob, ...] = (BENCHMARKING, WORKSPACE_LIMIT)
    styles: Sequence[Style] = MEMORY_STYLES

    def claim(self, root: Node, flow: Dataflow) -> Sequence[Node] | Declined:
        if flow.target.backend == "cpu":
            return Declined("needs a GPU")
        seeds = self.seeds(root, flow)
        if isinstance(seeds, Declined):
            return seeds
        if reason := next(filter(None, map(unusable_tensor, seeds)), None):
            return Declined(reason)
        return claims.grow(seeds, flow, is_fusable, with_followers=is_fusable(seeds[-1]))

    def seeds(self, root: Node, flow: Dataflow) -> list[Node] | Declined:
        """The nodes that a step starts from."""
        if type(root) in LOWERINGS:
            return [root]
        return Declined("takes pointwise, reduction, normalization, pooling, quantization and hipserve.* nodes only")

    def lower(self, nodes: Sequence[Node], flow: Dataflow) -> Iterator[Sequence[Launch]]:
        claimed, shared, tried = set(nodes), _shared(nodes, flow), []
        is_limited = flow.knob(WORKSPACE_LIMIT) < WORKSPACE_LIMIT.default
        for style in (*self.styles, *[FRUGAL] * is_limited):
            program = Program(flow.target, style, flow.places, shared)
            self.write(program, nodes, flow)
            way = launches(program, lambda slot: flow.escapes(slot, claimed))
            # Equal kernels are another way if they store to a tensor of the graph, which is not scratch memory.
            tensors = {slot for launch in way for slot in arena.slots_of(launch) if slot in flow.writer}
            if (content := (tensors, [(launch.source.digest, launch.grid) for launch in way])) not in tried:
                tried.append(content)
                yield way

    def write(self, program: Program, nodes: Sequence[Node], flow: Dataflow) -> None:
        for node in nodes:
            LOWERINGS[type(node)](program, node)
            program.finish()


def _shared(nodes: Sequence[Node], flow: Dataflow) -> set[Slot]:
    """The slots whose values reach several users, directly or through nodes that only move them."""
    shared: set[Slot] = set()
    for node in reversed(nodes):
        shared.update(slot for slot in flow.writes[node] if len(flow.readers[slot]) + flow.is_port(slot) > 1)
        moves = (
            node.operation in _SELECTIONS if isinstance(node, Pointwise) else isinstance(node, View | Concat | Gather)
        )
        if moves and flow.writes[node][0] in shared:
            shared.update(flow.reads[node])
    return shared
