"""TRITON_MATMUL and TRITON_CONV: a product, and after it whatever TRITON_FUSED would take."""

from abc import abstractmethod
from collections.abc import Sequence

from hipserve.engines.contract import ALLOW_TF32, Declined
from hipserve.engines.contraction import convolution, moe
from hipserve.engines.contraction.epilogue import Epilogue
from hipserve.engines.contraction.matmul import matmul
from hipserve.engines.contraction.product import Multiplier
from hipserve.engines.dataflow import Dataflow
from hipserve.engines.fusion.engine import FusedEngine, is_fusable
from hipserve.engines.fusion.expr import FLOAT32
from hipserve.engines.fusion.lower.arithmetic import real_kind
from hipserve.engines.fusion.program import Program
from hipserve.engines.fusion.style import PRODUCT_STYLES
from hipserve.engines.layout import CONVOLUTIONS
from hipserve.engines.precision import precision
from hipserve.graph import (
    BlockScaleDequantize,
    ConvolutionBwd,
    ConvolutionFwd,
    ConvolutionWrw,
    Matmul,
    MoeGroupedMatmul,
    MoeGroupedMatmulBwd,
    Node,
)


class _ProductEngine(FusedEngine):
    knobs = (*FusedEngine.knobs, ALLOW_TF32)
    styles = PRODUCT_STYLES

    def write(self, program: Program, nodes: Sequence[Node], flow: Dataflow) -> None:
        position, anchor = next((position, node) for position, node in enumerate(nodes) if not is_fusable(node))
        results, later = set(flow.writes[anchor]), []
        for node in nodes[position + 1 :]:
            if results.isdisjoint(flow.reads[node]):
                super().write(program, [node], flow)  # first, so that the epilogue finds it at hand
            else:
                results.update(flow.writes[node])
                later.append(node)
        operands = sum(tensor.nbytes for tensor in anchor.inputs)
        how = precision(flow, is_float32=real_kind(anchor) == FLOAT32)
        multiplier = Multiplier(program, how, Epilogue.after(anchor, later, flow), operands)
        self.write_product(multiplier, anchor, nodes[:position])
        program.finish()
        super().write(program, later, flow)

    @abstractmethod
    def write_product(self, multiplier: Multiplier, node: Node, prologues: Sequence[Node]) -> None: ...


class MatmulEngine(_ProductEngine):
    name = "TRITON_MATMUL"

    def seeds(self, root: Node, flow: Dataflow) -> list[Node] | Declined:
        if isinstance(root, Matmul | MoeGroupedMatmul | MoeGroupedMatmulBwd):
            return [root]
        for reader in flow.readers[flow.writes[root][0]][:1] if isinstance(root, BlockScaleDequantize) else ():
            *needed, _ = flow.pending(reader, flow.done)
            if isinstance(reader, Matmul) and all(_is_prologue(node, reader, flow) for node in needed):
                return [*needed, reader]
        return Declined("takes a matmul or a grouped matmul, with the dequantize nodes before it")

    def write_product(self, multiplier: Multiplier, node: Node, prologues: Sequence[Node]) -> None:
        if isinstance(node, Matmul):
            matmul(multiplier, node, {each.y: each for each in prologues if isinstance(each, BlockScaleDequantize)})
        elif isinstance(node, MoeGroupedMatmul):
            moe.forward(multiplier, node)
        elif isinstance(node, MoeGroupedMatmulBwd):
            moe.backward(multiplier, node)


def _is_prologue(node: Node, reader: Matmul, flow: Dataflow) -> bool:
    if not isinstance(node, BlockScaleDequantize) or flow.escapes(flow.writes[node][0], [reader]):
        return False
    aliases = [
        tensor for tensor in reader.inputs if tensor.value is None and flow.operand(tensor).slot in flow.writes[node]
    ]
    return set(aliases) == {node.y} and is_fusable(node)


class ConvolutionEngine(_ProductEngine):
    name = "TRITON_CONV"

    def seeds(self, root: Node, flow: Dataflow) -> list[Node] | Declined:
        return [root] if isinstance(root, CONVOLUTIONS) else Declined("takes a convolution or one of its gradients")

    def write_product(self, multiplier: Multiplier, node: Node, prologues: Sequence[Node]) -> None:
        if isinstance(node, ConvolutionFwd):
            convolution.forward(multiplier, node)
        elif isinstance(node, ConvolutionBwd):
            convolution.data_gradient(multiplier, node)
        elif isinstance(node, ConvolutionWrw):
            convolution.weight_gradient(multiplier, node)
