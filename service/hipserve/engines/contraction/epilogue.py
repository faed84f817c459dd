"""What follows a product in its kernel, and whether it would be faster in a kernel of its own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from hipserve.engines.contract import Slot
from hipserve.engines.dataflow import Dataflow
from hipserve.graph import Batchnorm, BatchnormBackward, Node, Pointwise, Reduction, View

_LONG_PRODUCT = 640  # terms


@dataclass(frozen=True)
class Epilogue:
    """Bytes are for each element of the product."""

    result: float  # bytes of the product in its own type
    stored: float  # a guess: what follows usually narrows it
    loaded: float  # bytes of other tensors of its size
    sums: int  # over its rows
    is_read_again: bool  # by a later kernel of the step, as a norm's input is

    @staticmethod
    def after(anchor: Node, later: Sequence[Node], flow: Dataflow) -> Epilogue:
        result, at_hand, loaded = anchor.outputs[0], set(flow.writes[anchor]), dict[Slot, float]()
        sums, is_read_again = 0, False
        for node in later:
            large = {flow.operand(each).slot: each for each in node.inputs if each.size == result.size > 1}
            if at_hand.isdisjoint(large):
                continue
            is_elementwise = isinstance(node, Pointwise | View)
            if is_elementwise or _row_sums(node):
                loaded |= {slot: tensor.data_type.bits / 8 for slot, tensor in large.items() if slot not in at_hand}
            at_hand.update(flow.writes[node] if is_elementwise else ())
            is_finished = is_elementwise or (isinstance(node, Reduction) and _row_sums(node))
            sums, is_read_again = sums + _row_sums(node), is_read_again or not is_finished
        own = result.data_type.bits / 8
        return Epilogue(own, min(own, 2) if later else own, sum(loaded.values()), sums, is_read_again)

    def is_faster_apart(self, depth: int) -> bool:
        """A long product has few programs on a processor, so its epilogue loads at a third of memory's speed."""
        return depth >= _LONG_PRODUCT and (self.loaded >= 2 * self.result or (self.loaded > 0 and self.is_read_again))


def _row_sums(node: Node) -> int:
    return 2 if isinstance(node, Batchnorm | BatchnormBackward) else isinstance(node, Reduction) and 0 in node.axes
