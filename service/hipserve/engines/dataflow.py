"""A graph as engines see it while it is being split: who reads what, where it lies, and what has run."""

from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Mapping

from hipserve.engines.contract import Knob, Operand, Slot
from hipserve.engines.layout import place
from hipserve.graph import Batchnorm, BatchnormInference, BlockScaleDequantize, Graph, Node, Pointwise, Tensor, View
from hipserve.target import Target

# These wait for their first reader, which can often compute them on the fly.
LAZY = (Pointwise, View, BatchnormInference, BlockScaleDequantize)
_MOST_ORIGINS = 8


class Dataflow:
    def __init__(self, graph: Graph, target: Target, knobs: Mapping[str, int]) -> None:
        self.graph, self.target, self._knobs = graph, target, knobs
        self.places = place(graph, target)
        self._ports = {self.places[tensor].slot for tensor in (*graph.inputs, *graph.outputs)}
        self.free_views = [node for node in graph.ordered if self._is_free(node)]
        nodes = [node for node in graph.ordered if not self._is_free(node)]
        self.reads = {node: self._slots(node.inputs) for node in nodes}
        self.writes = {node: self._slots(node.outputs) for node in nodes}
        self.writer = {slot: node for node in nodes for slot in self.writes[node]}
        self.readers: dict[Slot, list[Node]] = defaultdict(list)
        for node in nodes:
            for slot in self.reads[node]:
                self.readers[slot].append(node)
        self.follows = {node: [self.writer[slot] for slot in self.reads[node] if slot in self.writer] for node in nodes}
        self.updates = self._find_updates(nodes)
        self.order = self._schedule(nodes)
        self.position = {node: position for position, node in enumerate(self.order)}
        self.done: set[Node] = set()
        self._barriers: dict[Callable[[Node], bool], dict[Node, Node | None]] = {}

    def knob(self, knob: Knob) -> int:
        return self._knobs.get(knob.name, knob.default)

    def operand(self, tensor: Tensor) -> Operand:
        return self.places[tensor]

    def is_port(self, slot: Slot) -> bool:
        return slot in self._ports

    def escapes(self, slot: Slot, nodes: Container[Node]) -> bool:
        """Whether anyone but these nodes needs the slot's content."""
        return slot in self._ports or any(reader not in nodes for reader in self.readers[slot])

    def pending(self, node: Node, *taken: Container[Node]) -> list[Node]:
        """The node and all that must run before it, in a running order, without what is in `taken`."""
        found: dict[Node, None] = {}
        stack = [(node, iter(self.follows[node]))]
        while stack:
            for earlier in stack[-1][1]:
                if earlier not in found and not any(earlier in nodes for nodes in taken):
                    stack.append((earlier, iter(self.follows[earlier])))
                    break
            else:
                found[stack.pop()[0]] = None
        return list(found)

    def barrier(self, node: Node, passes: Callable[[Node], bool]) -> Node | None:
        """The last node in `order` that `node` is or depends on and that fails `passes`."""
        if passes not in self._barriers:
            last = self._barriers[passes] = {}
            for each in self.order:
                earlier = filter(None, (last[before] for before in self.follows[each]))
                last[each] = max(earlier, key=self.position.__getitem__, default=None) if passes(each) else each
        return self._barriers[passes][node]

    def _is_free(self, node: Node) -> bool:
        return isinstance(node, View) and self._slots([node.x]) == self._slots([node.y])

    def _slots(self, tensors: Iterable[Tensor]) -> list[Slot]:
        return list(dict.fromkeys(self.places[tensor].slot for tensor in tensors if tensor in self.places))

    def _find_updates(self, nodes: list[Node]) -> dict[Tensor, list[Tensor]]:
        """For each output, the inputs of its layout that it is an element-wise function of.

        The last node of such an update is made to follow those inputs' other readers, so that it can overwrite them.
        """
        origins: dict[Tensor, list[Tensor]] = defaultdict(list, {tensor: [tensor] for tensor in self.graph.inputs})
        for node in nodes:
            if isinstance(node, Pointwise | Batchnorm):
                for written in node.outputs:
                    near = [read for read in reversed(node.inputs) if read.dims == written.dims]
                    near.sort(key=lambda read: len(origins[read]))
                    origins[written] = [*dict.fromkeys(each for read in near for each in origins[read])][:_MOST_ORIGINS]
        updates = {
            output: [
                origin
                for origin in origins[output]
                if (origin.data_type, origin.strides) == (output.data_type, output.strides)
            ]
            for output in self.graph.outputs
        }
        # Nothing follows a last node, so these new edges close no cycle.
        last = {node: None for node in nodes if isinstance(node, Pointwise) and not self.readers[self.writes[node][0]]}
        for node in last:
            for origin in updates.get(node.outputs[0], ()):
                readers = self.readers[self.places[origin].slot]
                self.follows[node] += [reader for reader in readers[-_MOST_ORIGINS:] if reader not in last]
        return updates

    def _schedule(self, nodes: list[Node]) -> list[Node]:
        """The posted order, but that lazy nodes come just before their first reader and last nodes when they can."""
        position = {node: position for position, node in enumerate(nodes)}
        wanted = [node for node in nodes if not (isinstance(node, LAZY) and self.readers[self.writes[node][0]])]
        wanted.sort(key=lambda node: max(position[each] for each in (node, *self.follows[node])))
        order: dict[Node, None] = {}
        for node in wanted:
            if node not in order:
                order.update(dict.fromkeys(self.pending(node, order)))
        return list(order)
